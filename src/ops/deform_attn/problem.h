#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "core/arithmetic.h"
#include "core/head_rows.h"
#include "ops/deform_attn/call.h"

namespace gatherops::deform {

struct Level {
  Index height;
  Index width;
  Index first_pixel;  ///< In S.
  Index first_point;  ///< In K.
  Index points;

  [[nodiscard]] Index area() const { return height * width; }
};

/// The reference points of fused_deform_attn.
struct References {
  HeadRows rows;  ///< [B, Q, 1, columns]
  Index levels;   ///< L or 1
  Index size;     ///< 2 or 4
  double box_scale;

  [[nodiscard]] bool has_boxes() const { return size == 4; }
  [[nodiscard]] Index columns() const { return levels * size; }
  [[nodiscard]] Index column_of(Index level) const { return levels > 1 ? level * size : 0; }
  /// What part of a box's side an offset of 1 is.
  [[nodiscard]] double box_share(const Level& level) const {
    return box_scale / static_cast<double>(std::max<Index>(level.points, 1));
  }
};

/// A Call as the host reads it, with its levels checked.
struct Problem {
  Index batch;     ///< B
  Index pixels;    ///< S
  Index heads;     ///< M
  Index channels;  ///< D
  Index queries;   ///< Q
  Index points;    ///< K, of all levels together
  std::vector<Level> levels;
  SamplingMode mode;
  HeadRows value;                          ///< [B, S, M, D]
  HeadRows locations;                      ///< [B, Q, M, 2K]
  HeadRows weights;                        ///< [B, Q, M, K]
  std::optional<References> references{};  ///< With them, those two are offsets and logits.

  /// B * M: each is independent of the others.
  [[nodiscard]] Index all_heads() const { return batch * heads; }

  /// Whether the levels follow each other and fill S. Given starts may leave gaps, or overlap.
  [[nodiscard]] bool levels_fill_pixels() const {
    Index end = 0;
    for (const Level& level : levels) {
      if (level.first_pixel != end) return false;
      end += level.area();
    }
    return end == pixels;
  }

  [[nodiscard]] double multiply_adds() const {
    return 4.0 * static_cast<double>(all_heads() * queries * points) *
           static_cast<double>(channels);
  }
};

/// Shaped like the inputs.
struct Gradients {
  std::optional<MutableHeadRows> value;
  std::optional<MutableHeadRows> locations;
  std::optional<MutableHeadRows> weights;
  std::optional<MutableHeadRows> references{};

  [[nodiscard]] bool of_points() const { return locations || weights || references; }
};

struct ForwardProblem : Problem {
  MutableHeadRows output;  ///< [B, Q, M, D]
};

struct BackwardProblem : Problem {
  HeadRows grad_output;  ///< [B, Q, M, D]
  Gradients gradients;
};

}  // namespace gatherops::deform
