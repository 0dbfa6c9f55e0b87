#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "gatherops/context.h"
#include "gatherops/tensor.h"

// Sparse convolution and pooling over rows of features at integer coordinates.
// A site is a cell of the grid that has a row, and a tap is one position in the kernel's window.
// N input rows, Nout output rows, C channels. Every function throws Error on bad arguments.

namespace gatherops::sparse {
struct MapData;
}  // namespace gatherops::sparse

#pragma GCC visibility push(default)
namespace gatherops::sparse {

/// Each Dims holds one value for all spatial axes, or one for each.
struct KernelMapOptions {
  Dims kernel_size{};
  Dims stride{1};
  Dims padding{0};
  Dims dilation{1};
  Dims output_padding{0};  ///< For a transposed map.
  /// Keeps the input rows and their order, and centres an odd kernel on each.
  bool submanifold = false;
  bool transposed = false;
  /// [Nout, 1 + ndim], of the coordinates' dtype: the output rows, in place of those reached.
  std::optional<TensorView> out_coords{};
  /// [K, ndim], int32 or int64, in place of kernel_size, padding and dilation. Through tap k, the
  /// output at c reads the input at c * stride + offsets[k]; if transposed, the two change places.
  /// It needs out_coords, and the map's kernel size is {K}.
  std::optional<TensorView> offsets{};
  /// Every row of a repeated coordinate has pairs, as in spconv. In a submanifold map, each tap
  /// before the centre then has the opposite tap's pairs, turned around. Not with out_coords.
  bool keep_repeats = false;
};

struct PairOptions {
  std::int64_t num_in = 0;
  std::int64_t num_out = 0;
  Dims kernel_size{};  ///< The weight's leading axes: 1 to 7 sizes.
};

/// The pairs (input row, output row) of each tap. It never changes, serves any number of layers
/// and threads, and is cheap to copy.
class KernelMap {
 public:
  /// A map in which out_rows[i] reads in_rows[i] through taps[i], counted in row-major order. All
  /// three are [P], int32 or int64, in any order. A repeated pair counts each time.
  [[nodiscard]] static KernelMap from_pairs(const Context& context, const TensorView& in_rows,
                                            const TensorView& out_rows, const TensorView& taps,
                                            const PairOptions& options);

  /// [Nout, 1 + ndim], of the input coordinates' dtype. Nothing for a map from pairs.
  [[nodiscard]] std::optional<TensorView> out_coords() const;
  /// Empty for a map from pairs, or on an unbounded grid.
  [[nodiscard]] const Dims& out_shape() const;
  [[nodiscard]] const Dims& kernel_size() const;
  [[nodiscard]] std::int64_t num_in() const;
  [[nodiscard]] std::int64_t num_out() const;
  [[nodiscard]] std::int64_t num_pairs() const;

  /// The same pairs and taps the other way around: back to the input rows, in their order.
  [[nodiscard]] KernelMap inverse() const;

  /// The same map, with the tiles that a GPU's 16-bit convolutions would otherwise lay out in every
  /// call. They take 4 bytes for each row and tap of both sides. On the CPU there are none.
  [[nodiscard]] KernelMap tiled(const Context& context) const;

  /// Lets go of the map. Freeing a GPU's map otherwise waits for the whole device, unless it came
  /// from a factory. All uses of the map and its copies must come before, on the context's stream.
  void release_after(const Context& context) &&;

 private:
  friend struct MapData;
  explicit KernelMap(std::shared_ptr<const MapData> data) : data_(std::move(data)) {}

  std::shared_ptr<const MapData> data_;
};

/// Finds an output wherever an input lies in the window; outputs are sorted by coordinate. Where
/// coordinates repeat, the lowest-numbered row stands for the site, except that a submanifold
/// centre tap reads the row itself.
///
/// @param coords         [N, 1 + ndim], int32 or int64, batch first, in any row order
/// @param spatial_shape  the grid's 1 to 4 sizes; nothing is allocated for each cell. With none,
///                       the grid is unbounded, and coordinates may be negative.
[[nodiscard]] KernelMap kernel_map(const Context& context, const TensorView& coords,
                                   const Dims& spatial_shape, const KernelMapOptions& options);

enum class Activation : std::uint8_t { kNone, kRelu };

/// The output is activation(sum + bias + residual), rounded once.
struct ConvOptions {
  std::optional<TensorView> bias{};      ///< [Cout]
  std::optional<TensorView> residual{};  ///< [Nout, Cout]
  Activation activation = Activation::kNone;
  /// Splits the input and the output channels into this many equal runs, which do not mix.
  std::int64_t groups = 1;
};

/// For each pair, adds features[in_row] * weight[tap] to output[out_row]. All have one dtype.
///
/// @param features  [N, Cin]
/// @param weight    [*kernel_size, Cin / groups, Cout]
/// @param output    [Nout, Cout], overwritten
void conv(const Context& context, const TensorView& features, const TensorView& weight,
          const KernelMap& map, const MutableTensorView& output, const ConvOptions& options = {});

/// The gradients to compute. Each has its input's shape and dtype, and is overwritten.
struct ConvGradients {
  std::optional<MutableTensorView> features{};
  std::optional<MutableTensorView> weight{};
  std::optional<MutableTensorView> bias{};
  std::int64_t groups = 1;  ///< As in the forward pass.
};

/// `grad_output` is that of the sum: after a ReLU, zero it where the output is zero. It is then the
/// residual's gradient too.
void conv_backward(const Context& context, const TensorView& features, const TensorView& weight,
                   const KernelMap& map, const TensorView& grad_output,
                   const ConvGradients& gradients);

/// The largest of the inputs present, [N, C] to [Nout, C]. A row with no input is zero.
void max_pool(const Context& context, const TensorView& features, const KernelMap& map,
              const MutableTensorView& output);

/// On a tie the gradient goes to the lowest tap.
void max_pool_backward(const Context& context, const TensorView& features, const KernelMap& map,
                       const TensorView& grad_output, const MutableTensorView& grad_features);

/// The mean of the inputs present, [N, C] to [Nout, C]. A row with no input is zero.
void avg_pool(const Context& context, const TensorView& features, const KernelMap& map,
              const MutableTensorView& output);

void avg_pool_backward(const Context& context, const KernelMap& map, const TensorView& grad_output,
                       const MutableTensorView& grad_features);

struct VoxelizeOptions {
  std::array<double, 3> voxel_size{};
  /// The lowest x, y and z, then the upper bounds, which are excluded.
  std::array<double, 6> point_range{};
  /// Keeps each voxel's first points in place of their mean.
  std::optional<std::int64_t> max_points{};
  /// Drops the points of the voxels that are seen after this many.
  std::optional<std::int64_t> max_voxels{};
};

struct Voxels {
  Tensor features;        ///< [V, F], or with max_points [V, max_points, F], padded with zeros.
  Tensor coords;          ///< [V, 3] int32: cells as (x, y, z), in first-seen order.
  Tensor counts;          ///< [V] int32: how many points `features` holds of each voxel.
  Tensor point_to_voxel;  ///< [N] int64; -1 for a point that has no voxel.
};

/// Groups points [N, F], whose first three features are x, y and z, by cell. A point's cell is
/// floor((p - low) / size), in float32 unless the points are float64, on a grid of
/// round((high - low) / size) cells. Points outside it or the range, or not finite, are dropped.
[[nodiscard]] Voxels voxelize(const Context& context, const TensorView& points,
                              const VoxelizeOptions& options);

}  // namespace gatherops::sparse
#pragma GCC visibility pop
