#pragma once

// From coordinates to rows, and from rows to other rows. Every sum has a fixed order.
// Coordinates are [N, columns], int32 or int64, with any values.

#include <cstdint>
#include <optional>

#include "gatherops/context.h"
#include "gatherops/tensor.h"

#pragma GCC visibility push(default)
namespace gatherops::sparse {

/// Writes the lowest row of `coords` that equals each query, or -1, to `rows`, which is [M] int64.
void find(const Context& context, const TensorView& coords, const TensorView& queries,
          const MutableTensorView& rows);

struct Distinct {
  Tensor first_rows;  ///< [V] int64, ascending: the first row of each distinct coordinate.
  Tensor inverse;     ///< [N] int64: each row's number among those.
};

[[nodiscard]] Distinct unique(const Context& context, const TensorView& coords);

/// A sparse matrix, with K entries for each of its M rows.
struct Links {
  /// [M, K] or [M], int32 or int64: rows of the other side. An entry of -1 stands for nothing.
  TensorView rows;
  /// Shaped as `rows`, in any floating dtype. By default they are ones.
  std::optional<TensorView> weights{};
};

/// output[m] = sum over k of weights[m, k] * features[rows[m, k]]
///
/// @param features  [N, C]
/// @param output    [M, C], overwritten
void gather(const Context& context, const TensorView& features, const Links& links,
            const MutableTensorView& output);

enum class Reduction : std::uint8_t { kSum, kMean, kMax, kMin };

/// Sends each term, weights[m, k] * values[m], to row rows[m, k], and reduces each row's terms. A
/// mean divides by their number. A row with no term is zero.
///
/// @param values  [M, C]
/// @param output  [N, C], overwritten
void scatter(const Context& context, const TensorView& values, const Links& links,
             const MutableTensorView& output, Reduction reduce = Reduction::kSum);

/// The gradients to compute. Each has its input's shape and dtype, and is overwritten.
struct ScatterGradients {
  std::optional<MutableTensorView> values{};
  std::optional<MutableTensorView> weights{};
};

/// Of a tie, the first term gets the whole gradient. Only the weights' gradient, a maximum and a
/// minimum need `values`.
///
/// For `gather`, the features' gradient is `scatter` of the incoming one. The weights' gradient
/// comes from this call, with the incoming gradient as `values` and the features as `grad_output`.
void scatter_backward(const Context& context, const std::optional<TensorView>& values,
                      const Links& links, const TensorView& grad_output,
                      const ScatterGradients& gradients, Reduction reduce = Reduction::kSum);

/// Reduces each sample's rows. It is `scatter`, whose backward pass it shares, but refuses -1.
///
/// @param samples  [N]: each row's batch index
/// @param output   [batch_size, C], overwritten
void global_pool(const Context& context, const TensorView& features, const TensorView& samples,
                 const MutableTensorView& output, Reduction reduce);

struct Addend {
  TensorView features;  ///< [N, C]
  TensorView coords;    ///< [N, columns]
};

struct SparseSum {
  Tensor features;  ///< [V, C]
  Tensor coords;    ///< [V, columns], each once, in the order in which they first appear.
  Tensor inverse;   ///< int64: where each row went. `gather` with it gives the gradients.
};

/// Adds up the rows at each coordinate. Two addends must have the same dtypes.
[[nodiscard]] SparseSum add(const Context& context, const Addend& first,
                            const std::optional<Addend>& second = {});

}  // namespace gatherops::sparse
#pragma GCC visibility pop
