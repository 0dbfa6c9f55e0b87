#pragma once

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
  HeadRows value;      ///< [B, S, M, D]
  HeadRows locations;  ///< [B, Q, M, 2K]
  HeadRows weights;    ///< [B, Q, M, K]

  /// B * M: each is independent of the others.
  [[nodiscard]] Index all_heads() const { return batch * heads; }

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
};

struct ForwardProblem : Problem {
  MutableHeadRows output;  ///< [B, Q, M, D]
};

struct BackwardProblem : Problem {
  HeadRows grad_output;  ///< [B, Q, M, D]
  Gradients gradients;
};

}  // namespace gatherops::deform
