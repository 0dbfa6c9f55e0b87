// A sound call of each front end, for Arguments to spoil.

#include <array>

#include "arguments.h"
#include "core/element.h"
#include "core/views.h"
#include "perception_calls.h"

namespace gatherops::fuzz {
namespace {

/// For a size that others are computed from.
Index small(Arguments& draw) { return draw.size() % 63; }

bool deformable(Arguments& draw) {
  const DType dtype = draw.floating();
  const DType point_dtype = is_half(dtype) && draw.flag() ? DType::kFloat32 : dtype;
  const auto [batch, queries, channels] = std::array{draw.size(), draw.size(), draw.size()};
  const auto [heads, levels, points, side] =
      std::array{small(draw), draw.below(4), small(draw), small(draw)};
  DeformAttnOptions options{
      .level_start_index = draw.maybe([&]() -> TensorView {
        return draw.indices({levels}, [&](Index level) { return level * side * side; });
      }),
      .points_per_level = draw.maybe([&] { return std::vector(levels, draw.integer(points)); }),
      .mode = draw.flag() ? SamplingMode::kDiscrete : SamplingMode::kBilinear};
  const Dims each = options.points_per_level ? Dims{batch, queries, heads, levels * points}
                                             : Dims{batch, queries, heads, levels, points};
  const Dims pixels{batch, levels * side * side, heads, channels};
  const TensorView value = draw.tensor(dtype, pixels);
  const TensorView shapes = draw.indices({levels, 2}, [&](Index) { return side; });
  const TensorView locations = draw.tensor(point_dtype, with_last(each, 2));
  const TensorView weights = draw.tensor(point_dtype, each);
  const auto output = draw.tensor(dtype, {batch, queries, heads * channels});
  const Context context = draw.context();
  const Dims boxes{batch, queries, draw.flag() ? levels : 1, draw.flag() ? 2 : 4};
  const auto new_references = [&] { return draw.tensor(point_dtype, boxes); };
  const auto references = draw.maybe(new_references);
  const FusedDeformAttnOptions fused{options.level_start_index, options.points_per_level,
                                     draw.real(0.5)};
  if (draw.flag()) {
    return draw.attempt([&] {
      if (!references)
        return deform_attn(context, value, shapes, locations, weights, output, options);
      fused_deform_attn(context, value, shapes, *references, locations, weights, output, fused);
    });
  }
  const DeformAttnGradients gradients{
      draw.maybe([&] { return draw.tensor(dtype, pixels); }),
      draw.maybe([&] { return draw.tensor(point_dtype, with_last(each, 2)); }),
      draw.maybe([&] { return draw.tensor(point_dtype, each); })};
  const FusedDeformAttnGradients all{gradients.value, draw.maybe(new_references),
                                     gradients.sampling_locations, gradients.attention_weights};
  return draw.attempt([&] {
    if (references) {
      return fused_deform_attn_backward(context, value, shapes, *references, locations, weights,
                                        output, all, fused);
    }
    deform_attn_backward(context, value, shapes, locations, weights, output, gradients, options);
  });
}

/// What the three attention calls share.
struct Attending {
  explicit Attending(Arguments& draw)
      : dtype(draw.floating()),
        batch(small(draw)),
        queries(small(draw)),
        keys(small(draw)),
        kv_heads(draw.size()),
        heads(kv_heads * (1 + draw.below(5))),
        channels(draw.size()),
        value_channels(draw.size()),
        context(draw.context()) {}

  AttentionOptions options(Arguments& draw, const Dims& rows, const Dims& mask) const {
    const auto side = [&] { return draw.integer(draw.below(20)); };
    const auto per_head = [&]() -> TensorView { return draw.tensor(draw.floating(), {heads}); };
    AttentionOptions made{.causal = draw.flag(),
                          .mask = draw.maybe([&]() -> TensorView {
                            return draw.tensor(draw.flag() ? DType::kBool : draw.floating(), mask);
                          }),
                          .window = {.left = draw.maybe(side), .right = draw.maybe(side)},
                          .scale = draw.maybe([&] { return draw.real(0.5); }),
                          .softcap = draw.maybe([&] { return draw.real(5); }),
                          .alibi_slopes = draw.maybe(per_head),
                          .sinks = draw.maybe(per_head),
                          .lse = draw.maybe([&] { return draw.tensor(sum_dtype(dtype), rows); })};
    if (draw.flag()) made.q_offset = draw.integer(draw.below(9) - 4);
    if (draw.flag()) made.q_offset = TensorView(draw.indices({batch}, [](Index b) { return b; }));
    if (draw.below(4) == 3) made.dropout_p = draw.real(0.25);
    if (draw.below(8) != 7) made.dropout_seed = Index{7};
    if (draw.below(4) == 3)
      made.dropout_seed = TensorView(draw.indices({1}, [](Index) { return 7; }));
    return made;
  }

  static AttentionGradients gradients(Arguments& draw, const std::array<TensorView, 3>& qkv,
                                      const AttentionOptions& options) {
    const auto like = [&](const TensorView& input) {
      return draw.maybe([&] { return draw.tensor(input.dtype(), input.shape()); });
    };
    return {like(qkv[0]), like(qkv[1]), like(qkv[2]),
            options.sinks ? like(*options.sinks) : std::nullopt};
  }

  TensorView offsets(Arguments& draw, Index length) const {
    return draw.indices({batch + 1}, [=](Index b) { return b * length; });
  }

  DType dtype;
  Index batch;
  Index queries;
  Index keys;
  Index kv_heads;
  Index heads;
  Index channels;
  Index value_channels;
  Context context;
};

bool dense(Arguments& draw) {
  const Attending a(draw);
  const TensorView q = draw.tensor(a.dtype, {a.batch, a.queries, a.heads, a.channels});
  const TensorView k = draw.tensor(a.dtype, {a.batch, a.keys, a.kv_heads, a.channels});
  const TensorView v = draw.tensor(a.dtype, {a.batch, a.keys, a.kv_heads, a.value_channels});
  const auto output = draw.tensor(a.dtype, {a.batch, a.queries, a.heads, a.value_channels});
  const auto options = a.options(draw, {a.batch, a.queries, a.heads}, {a.queries, a.keys});
  if (draw.flag()) {
    const AttentionGradients to = Attending::gradients(draw, {q, k, v}, options);
    return draw.attempt(
        [&] { attention_backward(a.context, q, k, v, {output, options.lse}, to, options); });
  }
  return draw.attempt([&] { attention(a.context, q, k, v, output, options); });
}

bool packed(Arguments& draw) {
  const Attending a(draw);
  const Index tokens = a.batch * a.queries;
  const TensorView q = draw.tensor(a.dtype, {tokens, a.heads, a.channels});
  const TensorView k = draw.tensor(a.dtype, {a.batch * a.keys, a.kv_heads, a.channels});
  const TensorView v = draw.tensor(a.dtype, {a.batch * a.keys, a.kv_heads, a.value_channels});
  const TensorView q_ends = a.offsets(draw, a.queries);
  const TensorView k_ends = a.offsets(draw, a.keys);
  const auto output = draw.tensor(a.dtype, {tokens, a.heads, a.value_channels});
  const auto options = a.options(draw, {tokens, a.heads}, {tokens, 1, a.keys});
  if (draw.flag()) {
    const AttentionGradients to = Attending::gradients(draw, {q, k, v}, options);
    return draw.attempt([&] {
      varlen_attention_backward(a.context, q, k, v, q_ends, k_ends, {output, options.lse}, to,
                                options);
    });
  }
  return draw.attempt(
      [&] { varlen_attention(a.context, q, k, v, q_ends, k_ends, output, options); });
}

bool paged(Arguments& draw) {
  const Attending a(draw);
  const auto q_ends = draw.maybe([&] { return a.offsets(draw, a.queries); });
  const Index tokens = a.batch * (q_ends ? a.queries : 1);
  const Index page = 1 + draw.below(17);
  const TensorView q = draw.tensor(a.dtype, {tokens, a.heads, a.channels});
  const PagedKv kv{draw.tensor(a.dtype, {3, page, a.kv_heads, a.channels}),
                   draw.tensor(a.dtype, {3, page, a.kv_heads, a.value_channels}),
                   draw.indices({a.batch, ceil_div(a.keys, page)}, [](Index i) { return i % 3; }),
                   draw.indices({a.batch}, [&](Index b) { return a.keys / (b + 1); })};
  const auto output = draw.tensor(a.dtype, {tokens, a.heads, a.value_channels});
  const auto options = a.options(draw, {tokens, a.heads}, {a.keys});
  return draw.attempt([&] { paged_attention(a.context, q, kv, q_ends, output, options); });
}

bool write_cache(Arguments& draw) {
  const Attending a(draw);
  const TensorView k = draw.tensor(a.dtype, {a.queries, a.kv_heads, a.channels});
  const TensorView v = draw.tensor(a.dtype, {a.queries, a.kv_heads, a.value_channels});
  const auto k_cache = draw.tensor(a.dtype, {a.queries, a.keys, a.kv_heads, a.channels});
  const auto v_cache = draw.tensor(a.dtype, {a.queries, a.keys, a.kv_heads, a.value_channels});
  const TensorView slots = draw.indices({a.queries}, [](Index token) { return token - 1; });
  return draw.attempt([&] { write_kv_cache(a.context, k, v, k_cache, v_cache, slots); });
}

bool merge(Arguments& draw) {
  const DType dtype = draw.floating();
  const Dims shape{draw.size(), draw.size(), draw.size()};
  const auto out = [&] { return draw.tensor(dtype, shape); };
  const auto lse = [&] { return draw.tensor(sum_dtype(dtype), without_last(shape)); };
  const std::array parts{out(), lse(), out(), lse(), out(), lse()};
  const Context context = draw.context();
  if (draw.flag()) {
    const MergeGradients to{out(), lse(), out(), lse()};
    return draw.attempt([&] {
      merge_attention_backward(context, parts[0], parts[1], parts[2], parts[3],
                               {parts[4], parts[5]}, to);
    });
  }
  return draw.attempt([&] {
    merge_attention(context, parts[0], parts[1], parts[2], parts[3], parts[4], parts[5]);
  });
}

bool rotate(Arguments& draw) {
  const DType dtype = draw.floating();
  const auto [tokens, pairs] = std::array{draw.size(), small(draw)};
  const Index channels = 2 * pairs + draw.below(3);
  const auto rotation = [&] {
    const Dims shape{tokens, draw.size(), channels};
    const auto input = draw.tensor(dtype, shape);
    return draw.flag() ? Rotation(input) : Rotation(input, draw.tensor(dtype, shape));
  };
  const Rotation q = rotation();
  const std::optional<Rotation> k = draw.maybe(rotation);
  const RopeOptions options{draw.flag(), draw.flag(), draw.below(4) == 3};
  const DType angle_dtype = draw.flag() ? dtype : DType::kFloat32;
  const Context context = draw.context();
  if (draw.flag()) {
    const Dims shape{tokens, options.per_channel ? 2 * pairs : pairs};
    const std::array angles{draw.tensor(angle_dtype, shape), draw.tensor(angle_dtype, shape)};
    return draw.attempt([&] { apply_rope(context, q, k, angles[0], angles[1], options); });
  }
  const TensorView positions = draw.indices({tokens}, [](Index token) { return token % 5; });
  const TensorView table = draw.tensor(angle_dtype, {5, 2 * pairs});
  return draw.attempt([&] { rope(context, q, k, positions, table, options); });
}

bool fill_table(Arguments& draw) {
  const Index pairs = draw.size();
  const auto table = draw.tensor(draw.floating(), {draw.size(), 2 * pairs});
  const RopeTableOptions options{
      .base = draw.real(10000),
      .inv_freq = draw.maybe([&]() -> TensorView { return draw.tensor(draw.floating(), {pairs}); }),
      .scale = draw.real(1)};
  return draw.attempt([&] { rope_table({}, table, options); });
}

bool use_map(Arguments& draw, const sparse::KernelMap& built) {
  const sparse::KernelMap map = draw.flag() ? built : built.inverse();
  const DType dtype = draw.floating();
  const bool pools = draw.flag();
  const Index depth = draw.size();
  const Index width = pools ? depth : draw.size();
  const auto features = [&] { return draw.tensor(dtype, {map.num_in(), depth}); };
  const auto x = features();
  const auto y = draw.tensor(dtype, {map.num_out(), width});
  const Context context = draw.context();
  const Index pass = draw.below(4);
  if (pools) {
    const auto gradient = features();
    return draw.attempt([&] {
      if (pass < 2) (pass == 0 ? sparse::max_pool : sparse::avg_pool)(context, x, map, y);
      if (pass == 2) sparse::max_pool_backward(context, x, map, y, gradient);
      if (pass == 3) sparse::avg_pool_backward(context, map, y, gradient);
    });
  }
  const auto weights = [&] {
    return draw.tensor(dtype, with_last(with_last(map.kernel_size(), depth), width));
  };
  const auto weight = weights();
  const auto bias = draw.maybe([&] { return draw.tensor(dtype, {width}); });
  if (pass < 2) {
    const sparse::ConvOptions options{
        bias, draw.maybe([&] { return draw.tensor(dtype, {map.num_out(), width}); }),
        draw.flag() ? sparse::Activation::kRelu : sparse::Activation::kNone};
    return draw.attempt([&] { sparse::conv(context, x, weight, map, y, options); });
  }
  const sparse::ConvGradients gradients{draw.maybe(features), draw.maybe(weights), bias};
  return draw.attempt([&] { sparse::conv_backward(context, x, weight, map, y, gradients); });
}

bool map_coordinates(Arguments& draw) {
  const Index axes = 1 + draw.below(4);
  const auto each = [&](Index wanted) {
    std::vector<Index> values(draw.flag() ? axes : 1);
    for (Index& value : values) value = draw.integer(wanted);
    return Dims(values);
  };
  const Index step = 1 + draw.below(30);
  const TensorView coords =
      draw.indices({draw.size(), 1 + axes}, [&](Index i) { return i * step / 7 % 6; });
  const std::vector<Index> sides(axes, draw.integer(6 + draw.below(3)));
  const Index kind = draw.below(3);
  const sparse::KernelMapOptions options{.kernel_size = each(kind == 0 ? 3 : 1 + draw.below(3)),
                                         .stride = each(kind == 0 ? 1 : 1 + draw.below(3)),
                                         .padding = each(draw.below(2)),
                                         .dilation = each(1 + draw.below(2)),
                                         .output_padding = each(0),
                                         .submanifold = kind == 0,
                                         .transposed = kind == 2};
  const Context context = draw.context();
  std::optional<sparse::KernelMap> map;
  draw.attempt([&] { map = sparse::kernel_map(context, coords, Dims(sides), options); });
  return map && use_map(draw, *map);
}

bool map_pairs(Arguments& draw) {
  const Index count = draw.size();
  const auto list = [&](Index limit) {
    return draw.indices({count}, [=](Index i) { return i * i % limit; });
  };
  const std::array lists{list(5), list(7), list(3)};
  const sparse::PairOptions options{draw.integer(5), draw.integer(7), {draw.integer(3)}};
  std::optional<sparse::KernelMap> map;
  draw.attempt(
      [&] { map = sparse::KernelMap::from_pairs({}, lists[0], lists[1], lists[2], options); });
  return map && use_map(draw, *map);
}

bool group_points(Arguments& draw) {
  const TensorView points = draw.tensor(draw.floating(), {draw.size(), 2 + draw.size()});
  const auto limit = [&] { return draw.integer(1 + draw.below(5)); };
  const sparse::VoxelizeOptions options{
      {draw.real(0.25), draw.real(0.5), draw.real(0.01)},
      {draw.real(0), draw.real(-1), draw.real(0), draw.real(1), draw.real(1), draw.real(2)},
      draw.maybe(limit),
      draw.maybe(limit)};
  const Context context = draw.context();
  return draw.attempt([&] { (void)sparse::voxelize(context, points, options); });
}

}  // namespace

bool call_operator(int which, Arguments& draw) {
  constexpr std::array<bool (*)(Arguments&), kOperators> kCalls{
      deformable,   dense,         packed,        paged,           write_cache,
      merge,        rotate,        fill_table,    map_coordinates, map_pairs,
      group_points, compare_boxes, search_points, number_sites,    link_rows};
  try {
    return kCalls.at(which)(draw);
  } catch (const TooLarge&) {
    return false;
  }
}

}  // namespace gatherops::fuzz
