#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "conformance/results.h"
#include "core/text.h"
#include "core/views.h"
#include "gatherops/sparse.h"
#include "ops/sparse/map_data.h"

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): it misreads std::function.
namespace gatherops::conformance {
namespace {

using sparse::KernelMap;
using sparse::MapData;
using MakeMap = std::function<KernelMap(const Context&, Views)>;

/// Unsorted, and in a small grid often repeated.
MakeMap add_coordinates(Operands& draft, Index rows, bool long_kernel = false) {
  Random& random = draft.random;
  const Index axes = random.pick({1, 2, 3, 3, 4});
  const auto fill = [&](const auto& draw) {
    std::vector<Index> values(axes);
    std::ranges::generate(values, draw);
    return Dims(values);
  };
  sparse::KernelMapOptions options{.submanifold = random.chance(0.4)};
  options.transposed = !options.submanifold && rows < 500 && random.chance(0.3);
  const Index widest = long_kernel ? std::array{200, 17, 7, 5}[axes - 1] : axes > 2 ? 3 : 5;
  options.kernel_size =
      fill([&] { return random.integer(1, widest) | Index{options.submanifold}; });
  options.dilation = fill([&] { return random.pick({1, 1, 1, 2}); });
  if (!options.submanifold) {
    options.stride = fill([&] { return random.integer(1, 3); });
    options.padding = fill([&] { return random.integer(0, 2); });
  }
  const auto side = static_cast<Index>(
      std::pow(3.0 * static_cast<double>(rows), 1.0 / static_cast<double>(axes)));
  const Dims shape =
      fill([&] { return side + random.integer(9, 11) + (long_kernel ? 4 * widest : 0); });
  const Dims lows = fill(
      [&] { return random.pick({0, 4, 9}) + (long_kernel ? random.integer(0, 4 * widest) : 0); });

  std::vector<Index> coords;
  for (Index row = 0; row < rows; ++row) {
    coords.push_back(random.pick({0, 0, 2}));
    for (const Index low : lows)
      coords.push_back(low + random.integer(0, std::max<Index>(side, 1) - 1));
  }
  const std::size_t at = draft.add_indices("coords", {rows, axes + 1}, coords);
  const bool inverse = random.chance(0.2);
  options.keep_repeats = random.chance(0.5);
  return [=](const Context& context, Views views) {
    const KernelMap map = sparse::kernel_map(context, views[at], shape, options);
    return inverse ? map.inverse() : map;
  };
}

/// On an unbounded grid: to the outputs that are reached, or onto given ones by a window or a list.
/// If `wide`, there are up to seven axes, and often clusters too far apart for a key.
MakeMap add_unbounded(Operands& draft, Index rows, bool wide = false) {
  Random& random = draft.random;
  const Index axes = wide ? random.integer(3, 7) : random.integer(1, 4);
  const Index apart = wide && random.chance(0.7) ? Index{1} << 28 : 0;
  const DType dtype = random.pick({DType::kInt32, DType::kInt64});
  const auto side =
      1 +
      static_cast<Index>(std::pow(static_cast<double>(rows), 1.0 / static_cast<double>(axes)) / 2);
  const auto add = [&](const char* name, const Dims& shape, Index first_column) {
    std::vector<double> values(element_count(shape));
    for (Index i = 0; i < std::ssize(values); ++i) {
      values[i] = static_cast<double>(i % shape[1] < first_column ? random.integer(-1, 0)
                                                                  : random.integer(-side, side));
      if (first_column > 0 && i / shape[1] % 3 == 1) values[i] += static_cast<double>(apart);
    }
    return draft.add(name, dtype, shape, values);
  };
  const auto each_axis = [&](Index least, Index most) {
    std::vector<Index> values(axes);
    for (Index& value : values) value = random.integer(least, most);
    return Dims(values);
  };
  const std::size_t coords = add("coords", {rows, axes + 1}, 1);
  std::optional<std::size_t> outputs;
  std::optional<std::size_t> offsets;
  if (random.chance(0.75))
    outputs =
        random.chance(0.3) ? coords : add("out_coords", {random.integer(0, rows + 2), axes + 1}, 1);
  sparse::KernelMapOptions window{.stride = each_axis(1, random.pick({1, 3})),
                                  .transposed = random.chance(0.4)};
  if (outputs && random.chance(0.4)) {
    offsets = add("offsets", {random.integer(1, 9), axes}, 0);
  } else {
    window.kernel_size = each_axis(1, axes > 4 ? 2 : 3);
    window.padding = each_axis(0, random.pick({0, 2}));
    window.dilation = each_axis(1, random.pick({1, 2}));
  }
  if (wide && !outputs && random.chance(0.5)) {
    window = {.kernel_size = each_axis(1, 1), .submanifold = true};
    window.kernel_size[0] = window.kernel_size[static_cast<int>(axes) - 1] = 3;
  }
  window.keep_repeats = !outputs && random.chance(0.5);
  return [=](const Context& context, Views views) {
    sparse::KernelMapOptions options = window;
    if (outputs) options.out_coords = views[*outputs];
    if (offsets) options.offsets = views[*offsets];
    return sparse::kernel_map(context, views[coords], {}, options);
  };
}

MakeMap add_pairs(Operands& draft, Index rows) {
  Random& random = draft.random;
  const sparse::PairOptions options{.num_in = rows + 1,
                                    .num_out = random.integer(1, rows + 1),
                                    .kernel_size = {random.integer(1, 2), random.integer(1, 3)}};
  const Index count = random.integer(0, 3 * options.num_out);
  const auto add = [&](const char* name, Index limit) {
    std::vector<Index> values(count);
    for (Index& value : values) value = random.integer(0, limit - 1);
    return draft.add_indices(name, {count}, values);
  };
  const std::size_t ins = add("in_rows", options.num_in);
  const std::size_t outs = add("out_rows", options.num_out);
  const std::size_t taps = add("taps", element_count(options.kernel_size));
  return [=](const Context& context, Views views) {
    return KernelMap::from_pairs(context, views[ins], views[outs], views[taps], options);
  };
}

/// A submanifold map of few taps, for cases with many rows.
MakeMap add_plane(Operands& draft, Index rows) {
  std::vector<Index> coords;
  for (Index row = 0; row < rows; ++row) {
    coords.insert(coords.end(), {0, draft.random.integer(0, 99), draft.random.integer(0, 99)});
  }
  const std::size_t at = draft.add_indices("coords", {rows, 3}, coords);
  return [=](const Context& context, Views views) {
    return sparse::kernel_map(context, views[at], {100, 100},
                              {.kernel_size = {3, 1}, .submanifold = true});
  };
}

MakeMap add_map(Operands& draft, Index rows) {
  return draft.random.chance(0.2) ? add_pairs(draft, rows) : add_coordinates(draft, rows);
}

std::vector<Tensor> tensors_of(const KernelMap& kmap) {
  const MapData& map = MapData::of(kmap);
  std::vector<Tensor> tensors{map.tap_starts};
  for (const sparse::Side& side : {map.inputs, map.outputs}) {
    tensors.insert(tensors.end(), {side.order, side.own, side.other});
    if (side.coords) tensors.push_back(*side.coords);
  }
  return tensors;
}

Case kernel_map_case(int index) {
  Operands draft(index);
  const bool unbounded = index >= 160;
  const bool long_kernel = index >= 120 && !unbounded;
  const Index most_rows = long_kernel ? 12 : unbounded ? 80 : draft.random.pick({3, 150});
  const Index rows = index % 40 == 7 && index < 120 ? 9000 : draft.random.integer(0, most_rows);
  const MakeMap make = unbounded     ? add_unbounded(draft, rows, index >= 210)
                       : long_kernel ? add_coordinates(draft, rows, true)
                                     : add_map(draft, rows);
  return case_of_results(
      draft, concat("case ", index, " (", rows, " rows)"),
      [=](const Context& context, Views views) { return tensors_of(make(context, views)); });
}

/// A map on the sorted outputs of another, as in a network. An unbounded grid's sites lie about the
/// origin, at the edge of the cube that a GPU hashes, or far outside it.
Case chained_map_case(int index) {
  Operands draft(index);
  Random& random = draft.random;
  const bool bounded = random.chance(0.4);
  const Index rows = random.pick({1, 100, 100, 100, 2500});
  const Index low = bounded ? 0 : random.pick({-20, -20, 32740, -32780, 1'000'000});
  std::vector<Index> coords;
  for (Index row = 0; row < rows; ++row) {
    coords.insert(coords.end(), {random.integer(0, 1), random.integer(0, 5), random.integer(0, 39),
                                 low + random.integer(0, 39)});
  }
  draft.add_indices("coords", {rows, 4}, coords);
  const sparse::KernelMapOptions first{.kernel_size = {1, 1, 3}, .stride = {random.integer(1, 2)}};
  sparse::KernelMapOptions second{.kernel_size = {1, 3, 3},
                                  .submanifold = random.chance(0.5),
                                  .keep_repeats = random.chance(0.5)};
  if (!second.submanifold) second.stride = {random.integer(1, 3)};
  return case_of_results(
      draft, concat("case ", index, " (", rows, " rows from ", low, ")"),
      [=](const Context& context, Views views) {
        const KernelMap map =
            sparse::kernel_map(context, views[0], bounded ? Dims{6, 40, 40} : Dims{}, first);
        const TensorView sites = map.out_coords().value_or(views[0]);
        return tensors_of(sparse::kernel_map(context, sites, map.out_shape(), second));
      });
}

Case conv_case(int index, std::optional<DType> dtype = {}) {
  Operands draft(index, dtype);
  Random& random = draft.random;
  draft.aligned = index % 3 == 0;
  const bool many_rows = index % 25 == 3;
  const bool grouped = index >= 100;
  const Index rows = many_rows ? (grouped ? 1100 : 4500)
                               : random.integer(0, grouped ? 40 : random.pick({3, 30, 90}));
  const MakeMap make =
      grouped && index % 4 == 0 ? add_unbounded(draft, rows) : add_map(draft, rows);
  const KernelMap sizes = rehearse(draft, make);
  const Index widest = many_rows || sizes.num_pairs() > 1000 ? 5 : random.pick({5, 20, 70});
  const auto channels = [&] {
    return widest > 5 && random.chance(0.3) ? random.pick({16, 32, 64})
                                            : random.integer(random.chance(0.05) ? 0 : 1, widest);
  };
  const bool depthwise = grouped && index % 3 != 0;
  const Index groups = depthwise ? (widest > 20 ? 144 : 1 + channels())
                       : grouped ? random.integer(2, 3)
                                 : 1;
  const Index inputs = groups * (depthwise ? 1 : channels());
  const Index outputs = groups * (depthwise ? 1 : channels());
  const Dims feature_shape{sizes.num_in(), inputs};
  const Dims weight_shape = with_last(with_last(sizes.kernel_size(), inputs / groups), outputs);
  const Dims output_shape{sizes.num_out(), outputs};

  const std::size_t features = draft.add_random("features", draft.dtype, feature_shape);
  const std::size_t weight = draft.add_random("weight", draft.dtype, weight_shape, 0.3);
  const std::size_t bias = draft.add_random("bias", draft.dtype, {outputs});
  const std::size_t incoming = draft.add_random("grad_output", draft.dtype, output_shape, 0.3);
  const std::size_t output = draft.add("output", draft.dtype, output_shape);
  const bool with_bias = random.chance(0.5);
  const auto maybe = [&](const char* name, const Dims& shape) {
    return random.chance(0.8) ? std::optional(draft.add(name, draft.dtype, shape)) : std::nullopt;
  };
  const std::array gradients{maybe("features' gradient", feature_shape),
                             maybe("weight's gradient", weight_shape),
                             maybe("bias's gradient", {outputs})};
  const std::size_t residual = draft.add_random("residual", draft.dtype, output_shape);
  const bool with_residual = random.chance(0.4);
  const auto activation = random.pick({sparse::Activation::kNone, sparse::Activation::kRelu});
  return {concat("case ", index, " (", draft.dtype, " ", feature_shape, " by ", weight_shape, ")"),
          std::move(draft.list), [=](const Context& context, Views views) {
            const KernelMap map = make(context, views);
            sparse::ConvOptions options{.activation = activation, .groups = groups};
            if (with_residual) options.residual = views[residual];
            if (with_bias) options.bias = views[bias];
            sparse::conv(context, views[features], views[weight], map, views[output], options);
            const auto wanted = [&](std::optional<std::size_t> at) {
              return at ? std::optional(views[*at]) : std::nullopt;
            };
            sparse::conv_backward(
                context, views[features], views[weight], map, views[incoming],
                {wanted(gradients[0]), wanted(gradients[1]), wanted(gradients[2]), groups});
          }};
}

/// What a GPU's tiled kernels take: 16-bit rows of whole packs, and a weight in either layout.
Case tiled_conv_case(int index) {
  Operands draft(index);
  Random& random = draft.random;
  draft.dtype = index % 2 == 0 ? DType::kFloat16 : DType::kBFloat16;
  // Between them they reach every shape of block, with and without padding.
  constexpr std::array<std::array<Index, 2>, 7> kChannels{
      {{8, 16}, {16, 24}, {32, 32}, {40, 64}, {16, 88}, {136, 8}, {64, 128}}};
  const auto [inputs, outputs] = kChannels[index / 4 % kChannels.size()];
  const Index most_rows = inputs * outputs > 1024 ? 12 : 90;
  const Index rows = index == 1 ? 2200 : random.integer(1, most_rows);
  const MakeMap make = index == 1 ? add_plane(draft, rows) : add_map(draft, rows);
  const KernelMap sizes = rehearse(draft, make);
  const bool depth_last = index / 2 % 2 == 0;
  const Dims weight_shape = with_last(with_last(sizes.kernel_size(), depth_last ? outputs : inputs),
                                      depth_last ? inputs : outputs);
  const Dims in_shape{sizes.num_in(), inputs};
  const Dims out_shape{sizes.num_out(), outputs};

  const std::size_t bias = draft.add_random("bias", draft.dtype, {outputs});
  const std::size_t weight_gradient = draft.add("weight's gradient", draft.dtype, weight_shape);
  const std::size_t features = draft.add_random("features", draft.dtype, in_shape);
  const std::size_t weight = draft.add_random("weight", draft.dtype, weight_shape, 0.3);
  const std::size_t residual = draft.add_random("residual", draft.dtype, out_shape);
  const std::size_t incoming = draft.add_random("grad_output", draft.dtype, out_shape, 0.3);
  const std::size_t output = draft.add("output", draft.dtype, out_shape);
  const std::size_t gradient = draft.add("features' gradient", draft.dtype, in_shape);
  for (Operand& operand : std::span(draft.list).subspan(features))
    operand.layout = Layout::kContiguous;
  const bool fused = random.chance(0.5);
  const bool holds_tiles = random.chance(0.5);
  return {
      concat("case ", index, " (", draft.dtype, " ", in_shape, " by ", weight_shape, ")"),
      std::move(draft.list), [=](const Context& context, Views views) {
        const KernelMap map =
            holds_tiles ? make(context, views).tiled(context) : make(context, views);
        const auto laid_out = [&](const MutableTensorView& view) {
          return depth_last ? transposed(view, view.rank() - 2, view.rank() - 1) : view;
        };
        const sparse::ConvOptions epilogue{views[bias], views[residual], sparse::Activation::kRelu};
        sparse::conv(context, views[features], laid_out(views[weight]), map, views[output],
                     fused ? epilogue : sparse::ConvOptions{});
        sparse::conv_backward(context, views[features], laid_out(views[weight]), map,
                              views[incoming], {views[gradient], laid_out(views[weight_gradient])});
      }};
}

Case pool_case(int index) {
  Operands draft(index);
  Random& random = draft.random;
  const MakeMap make = add_map(draft, random.integer(0, random.pick({3, 30, 30, 400})));
  const KernelMap sizes = rehearse(draft, make);
  const Index channels = random.integer(0, sizes.num_pairs() > 1000 ? 5 : 35);
  const Dims in_shape{sizes.num_in(), channels};
  const Dims out_shape{sizes.num_out(), channels};
  const bool maximum = random.chance(0.5);

  std::vector<double> values = random.reals(in_shape, -2, 0.5);
  for (double& value : values) {
    value = std::round(value * 2) / 2;  // Many ties.
    if (random.chance(0.02)) value = random.pick({kNaN, -kInf});
  }
  const std::size_t features = draft.add("features", draft.dtype, in_shape, values);
  const std::size_t incoming = draft.add_random("grad_output", draft.dtype, out_shape);
  const std::size_t output = draft.add("output", draft.dtype, out_shape);
  const std::size_t gradient = draft.add("gradient", draft.dtype, in_shape);
  return {concat("case ", index, " (", maximum ? "max " : "mean ", draft.dtype, " ", in_shape, ")"),
          std::move(draft.list), [=](const Context& context, Views views) {
            const KernelMap map = make(context, views);
            (maximum ? sparse::max_pool : sparse::avg_pool)(context, views[features], map,
                                                            views[output]);
            maximum ? sparse::max_pool_backward(context, views[features], map, views[incoming],
                                                views[gradient])
                    : sparse::avg_pool_backward(context, map, views[incoming], views[gradient]);
          }};
}

Case voxelize_case(int index) {
  Operands draft(index);
  Random& random = draft.random;
  const Index count =
      index % 20 == 5 ? 17000 : random.integer(0, random.pick({3, 30, 300, 300, 300, 300}));
  const Dims shape{count, random.integer(3, 5)};
  std::vector<double> points = random.reals(shape, -2.5, 2.5);
  for (double& value : points) {
    value = std::round(value * 16) / 16;  // Exact in every dtype, and often on a boundary.
    if (random.chance(0.01)) value = random.pick({kNaN, kInf});
  }
  draft.add("points", draft.dtype, shape, points);
  const double size = random.pick({0.125, 0.5, 1.5});
  sparse::VoxelizeOptions options{.voxel_size = {size, 1, size},
                                  .point_range = {-2, -2, -1, 2, 1, 2}};
  if (random.chance(0.5)) options.max_points = random.integer(1, 4);
  if (random.chance(0.3)) options.max_voxels = random.integer(0, 30);
  return case_of_results(draft, concat("case ", index, " (", draft.dtype, " ", shape, ")"),
                         [=](const Context& context, Views views) {
                           const auto [features, coords, counts, point_to_voxel] =
                               sparse::voxelize(context, views[0], options);
                           return std::vector{features, coords, counts, point_to_voxel};
                         });
}

}  // namespace

Suite kernel_map_suite() { return {"kernel_map", 260, kernel_map_case}; }
Suite sparse_conv_suite() {
  return {"sparse_conv", 130, [](int index) { return conv_case(index); }};
}
Suite float64_conv_suite() {
  return {"float64_conv", 3, [](int index) { return conv_case(index, DType::kFloat64); }};
}
Suite chained_map_suite() { return {"chained_maps", 24, chained_map_case}; }
Suite tiled_conv_suite() { return {"tiled_conv", 28, tiled_conv_case}; }
Suite sparse_pool_suite() { return {"sparse_pool", 60, pool_case}; }
Suite voxelize_suite() { return {"voxelize", 40, voxelize_case}; }

std::vector<Suite> lookup_suites();

std::vector<Suite> sparse_suites() {
  std::vector suites{kernel_map_suite(),  sparse_conv_suite(), tiled_conv_suite(),
                     sparse_pool_suite(), voxelize_suite(),    float64_conv_suite(),
                     chained_map_suite()};
  std::ranges::copy(lookup_suites(), std::back_inserter(suites));
  return suites;
}

}  // namespace gatherops::conformance
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)
