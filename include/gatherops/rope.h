#pragma once

#include <optional>

#include "gatherops/context.h"
#include "gatherops/tensor.h"

// Rotary position embedding (Su et al., RoFormer, 2021). R is the rotary dimension: even, and at
// most the head size. Channels past R keep their bits. All calls throw Error on bad arguments.

#pragma GCC visibility push(default)
namespace gatherops {

struct RopeTableOptions {
  /// Pair i turns by base^(-2i / R) a position.
  double base = 10000;
  /// [R / 2]: each pair's angle for one position, in place of `base`.
  std::optional<TensorView> inv_freq{};
  /// Multiplies the table, as YaRN does.
  double scale = 1;
};

/// Fills `table`, [positions, R], with R / 2 cosines and then R / 2 sines a row, computed in
/// double.
void rope_table(const Context& context, const MutableTensorView& table,
                const RopeTableOptions& options = {});

/// A tensor [..., heads, D] and where its rotation goes.
struct Rotation {
  /// In place.
  Rotation(const MutableTensorView& tensor) : input(tensor), output(tensor) {}
  Rotation(const TensorView& from, const MutableTensorView& to) : input(from), output(to) {}

  TensorView input;
  MutableTensorView output;
};

struct RopeOptions {
  /// Pairs are channels (2i, 2i + 1), not (i, i + R / 2).
  bool interleaved = false;
  /// Applies the transposed rotation, which turns an output's gradient into the input's.
  bool backward = false;
  /// Cosines and sines come for each of the R channels, not for each pair. apply_rope only.
  bool per_channel = false;
};

/// Rotates q, and k if given, by rows of `table`, which is float32 or has the data's dtype.
/// `positions` broadcasts over their leading axes.
void rope(const Context& context, const Rotation& q, const std::optional<Rotation>& k,
          const TensorView& positions, const TensorView& table, const RopeOptions& options = {});

/// As rope, with `cos` and `sin` [..., R / 2] already gathered. They broadcast over the leading
/// axes.
void apply_rope(const Context& context, const Rotation& q, const std::optional<Rotation>& k,
                const TensorView& cos, const TensorView& sin, const RopeOptions& options = {});

}  // namespace gatherops
#pragma GCC visibility pop
