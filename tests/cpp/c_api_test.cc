// Each function of the C API must give the bits of the C++ call that it stands for.

#include "gatherops/c_api.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "core/views.h"
#include "gatherops/gatherops.h"

// Leaving fields out is how the API is meant to be used.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace gatherops {
namespace {

/// One tensor, as both APIs see it.
struct Both : MutableTensorView {
  gatherops_tensor raw;

  // NOLINTNEXTLINE(google-explicit-constructor)
  operator const gatherops_tensor*() const { return &raw; }
};

class CApi : public testing::Test {
 protected:
  const Both& floats(const Dims& shape) {
    std::vector<float>& values = floats_.emplace_back(element_count(shape));
    for (float& value : values) value = std::fabs(std::sin(static_cast<float>(++drawn_)));
    return both({values.data(), shape});
  }

  const Both& indices(const Dims& shape, std::vector<Index> values) {
    return both({indices_.emplace_back(std::move(values)).data(), shape});
  }

  const Both& unwritten(const Dims& shape) {
    return indices(shape, std::vector<Index>(element_count(shape), -7));
  }

  static MutableTensorView view(const gatherops_tensor* raw) {
    return {raw->data, static_cast<DType>(raw->dtype), Dims(std::span(raw->shape, raw->rank))};
  }

  static bool same(const gatherops_tensor& raw, const TensorView& view) {
    return Dims(std::span(raw.shape, raw.rank)) == view.shape() &&
           std::memcmp(raw.data, view.data(),
                       element_count(view.shape()) * size_of(view.dtype())) == 0;
  }

  /// Both calls start from the same memory, and must leave the same.
  void expect_alike(const std::function<gatherops_status()>& in_c,
                    const std::function<void()>& in_cpp) {
    const auto before = std::pair(floats_, indices_);
    ASSERT_EQ(in_c(), GATHEROPS_OK) << gatherops_last_error();
    const auto from_c = std::pair(floats_, indices_);
    EXPECT_NE(from_c, before);
    for (std::size_t i = 0; i < floats_.size(); ++i)
      std::ranges::copy(before.first[i], floats_[i].begin());
    for (std::size_t i = 0; i < indices_.size(); ++i)
      std::ranges::copy(before.second[i], indices_[i].begin());
    in_cpp();
    EXPECT_EQ(std::pair(floats_, indices_), from_c);
  }

  static testing::AssertionResult refused(gatherops_status status, std::string_view text,
                                          gatherops_status expected = GATHEROPS_BAD_VALUE) {
    const std::string message = gatherops_last_error();
    return testing::AssertionResult(status == expected && message.find(text) != std::string::npos)
           << status << " " << message;
  }

 private:
  const Both& both(const MutableTensorView& view) {
    gatherops_tensor raw{view.data(), static_cast<std::int32_t>(view.dtype()), view.rank()};
    std::ranges::copy(view.shape(), raw.shape);
    return tensors_.emplace_back(Both{view, raw});
  }

  int drawn_ = 0;
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<Index>> indices_;
  std::deque<Both> tensors_;
};

TEST_F(CApi, DeformableAttention) {
  const Both &value = floats({1, 9, 2, 4}), &shapes = indices({2, 2}, {2, 2, 1, 3});
  const Both &starts = indices({2}, {4, 0}), &references = floats({1, 3, 1, 4});
  const Both &points = floats({1, 3, 2, 3, 2}), &weights = floats({1, 3, 2, 3});
  const Both &output = floats({1, 3, 8}), &d_value = floats(value.shape());
  const Both &d_points = floats(points.shape()), &d_weights = floats(weights.shape());
  const Both& d_references = floats(references.shape());
  const std::vector<Index> counts{1, 2};

  const gatherops_deform_attn_args args{
      sizeof args, value, shapes, points, weights, output, starts, {counts.data(), 2}, 1};
  const DeformAttnOptions options{starts, counts, SamplingMode::kDiscrete};
  expect_alike([&] { return gatherops_deform_attn(nullptr, &args); },
               [&] { deform_attn({}, value, shapes, points, weights, output, options); });
  const gatherops_deform_attn_gradients to{sizeof to, output, d_value, d_points, d_weights};
  expect_alike([&] { return gatherops_deform_attn_backward(nullptr, &args, &to); },
               [&] {
                 deform_attn_backward({}, value, shapes, points, weights, output,
                                      {d_value, d_points, d_weights}, options);
               });

  const double box_scale = 0.25;
  const gatherops_fused_deform_attn_args fused{
      sizeof fused, value,  shapes, references,         points,
      weights,      output, starts, {counts.data(), 2}, &box_scale};
  const FusedDeformAttnOptions with{starts, counts, box_scale};
  expect_alike(
      [&] { return gatherops_fused_deform_attn(nullptr, &fused); },
      [&] { fused_deform_attn({}, value, shapes, references, points, weights, output, with); });
  const gatherops_fused_deform_attn_gradients all{sizeof all,   output,   d_value,
                                                  d_references, d_points, d_weights};
  expect_alike([&] { return gatherops_fused_deform_attn_backward(nullptr, &fused, &all); },
               [&] {
                 fused_deform_attn_backward({}, value, shapes, references, points, weights, output,
                                            {d_value, d_references, d_points, d_weights}, with);
               });
}

TEST_F(CApi, DenseAttentionWithEveryOption) {
  const Both &q = floats({1, 5, 2, 4}), &k = floats({1, 9, 1, 4}), &v = floats(k.shape());
  const Both &output = floats(q.shape()), &lse = floats({1, 5, 2}), &mask = floats({1, 2, 5, 9});
  const Both &slopes = floats({2}), &sinks = floats({2}), &incoming = floats(q.shape());
  const Both &d_lse = floats(lse.shape()), &d_q = floats(q.shape()), &d_k = floats(k.shape());
  const Both &d_v = floats(v.shape()), &d_sinks = floats({2});
  const std::int64_t left = 3, right = 1, offset = 2;
  const double scale = 0.7, softcap = 2;
  const gatherops_attention_args args{.struct_size = sizeof args,
                                      .q = q,
                                      .k = k,
                                      .v = v,
                                      .output = output,
                                      .lse = lse,
                                      .mask = mask,
                                      .alibi_slopes = slopes,
                                      .sinks = sinks,
                                      .window_left = &left,
                                      .window_right = &right,
                                      .q_offset = &offset,
                                      .scale = &scale,
                                      .softcap = &softcap,
                                      .dropout_p = 0.25,
                                      .dropout_seed = 7};
  const AttentionOptions options{false,  mask,  {left, right}, offset, scale, softcap,
                                 slopes, sinks, lse,           0.25,   7};
  expect_alike([&] { return gatherops_attention(nullptr, &args); },
               [&] { attention({}, q, k, v, output, options); });
  const gatherops_attention_gradients to{sizeof to, incoming, d_lse, d_q, d_k, d_v, d_sinks};
  expect_alike([&] { return gatherops_attention_backward(nullptr, &args, &to); },
               [&] {
                 attention_backward({}, q, k, v, {incoming, d_lse}, {d_q, d_k, d_v, d_sinks},
                                    options);
               });
}

TEST_F(CApi, PackedAndPagedAttention) {
  const Both &q = floats({4, 2, 4}), &k = floats({6, 1, 4}), &v = floats(k.shape());
  const Both &cu_q = indices({3}, {0, 1, 4}), &cu_k = indices({3}, {0, 2, 6});
  const Both &output = floats(q.shape()), &d_k = floats(k.shape()), &offsets = indices({2}, {0, 2});
  gatherops_attention_args args{.struct_size = sizeof args,
                                .q = q,
                                .k = k,
                                .v = v,
                                .output = output,
                                .cu_seqlens_q = cu_q,
                                .cu_seqlens_k = cu_k,
                                .q_offsets = offsets,
                                .causal = 1};
  const AttentionOptions options{.causal = true, .q_offset = TensorView(offsets)};
  expect_alike([&] { return gatherops_varlen_attention(nullptr, &args); },
               [&] { varlen_attention({}, q, k, v, cu_q, cu_k, output, options); });
  const gatherops_attention_gradients to{.struct_size = sizeof to, .output = output, .k = d_k};
  expect_alike(
      [&] { return gatherops_varlen_attention_backward(nullptr, &args, &to); },
      [&] { varlen_attention_backward({}, q, k, v, cu_q, cu_k, {output}, {.k = d_k}, options); });
  EXPECT_TRUE(refused(gatherops_attention(nullptr, &args), "args.cu_seqlens_q must be null"));

  const Both &k_cache = floats({2, 4, 1, 4}), &v_cache = floats(k_cache.shape()),
             &each = floats({1});
  const Both &slots = indices({6}, {4, 5, 0, 1, 2, 3}), &table = indices({2, 1}, {1, 0});
  const Both& lengths = indices({2}, {2, 4});
  const double half = 0.5;
  const gatherops_write_kv_cache_args write{sizeof write, k,     v,       k_cache,
                                            v_cache,      slots, {&half}, {nullptr, each}};
  expect_alike([&] { return gatherops_write_kv_cache(nullptr, &write); },
               [&] { write_kv_cache({}, k, v, k_cache, v_cache, slots, half, TensorView(each)); });
  args = {.struct_size = sizeof args,
          .q = q,
          .k = k_cache,
          .v = v_cache,
          .output = output,
          .cu_seqlens_q = cu_q,
          .block_table = table,
          .kv_lens = lengths,
          .k_scale = write.k_scale,
          .v_scale = write.v_scale,
          .causal = 1};
  expect_alike([&] { return gatherops_paged_attention(nullptr, &args); },
               [&] {
                 paged_attention({}, q, {k_cache, v_cache, table, lengths, half, TensorView(each)},
                                 cu_q, output, {.causal = true});
               });
}

TEST_F(CApi, APagedCallThatCouldSeeTheFutureMustSayWhetherItDoes) {
  const Both &q = floats({2, 1, 4}), &cache = floats({1, 2, 1, 4}), &output = floats(q.shape());
  const Both &table = indices({1, 1}, {0}), &length = indices({1}, {2});
  const Both& ends = indices({2}, {0, 2});
  gatherops_attention_args args{.struct_size = sizeof args,
                                .q = q,
                                .k = cache,
                                .v = cache,
                                .output = output,
                                .cu_seqlens_q = ends,
                                .block_table = table,
                                .kv_lens = length};
  const auto in_c = [&] { return gatherops_paged_attention(nullptr, &args); };
  EXPECT_TRUE(refused(in_c(), "causal or non_causal must be set"));
  args.non_causal = 1;
  expect_alike(in_c, [&] {
    paged_attention({}, q, {cache, cache, table, length}, ends, output, {.causal = false});
  });
  args.causal = 1;
  EXPECT_TRUE(refused(in_c(), "must not both be set"));

  // In decode the flag changes nothing, until an offset puts the query before some keys.
  args.causal = args.non_causal = 0;
  args.cu_seqlens_q = nullptr;
  args.block_table = indices({2, 1}, {0, 0});
  args.kv_lens = indices({2}, {1, 2});
  EXPECT_EQ(in_c(), GATHEROPS_OK);
  const std::int64_t first = 0;
  args.q_offset = &first;
  EXPECT_TRUE(refused(in_c(), "causal or non_causal must be set"));
}

TEST_F(CApi, DropoutNeedsOneSeed) {
  const Both &x = floats({1, 2, 1, 4}), &output = floats(x.shape());
  gatherops_attention_args args{sizeof args, x, x, x, output};
  args.dropout_p = 0.5;
  EXPECT_TRUE(refused(gatherops_attention(nullptr, &args), "dropout_seed must be given"));
  args.dropout_seed_tensor = indices({1}, {0});
  EXPECT_EQ(gatherops_attention(nullptr, &args), GATHEROPS_OK);
  args.dropout_seed = 3;
  EXPECT_TRUE(refused(gatherops_attention(nullptr, &args), "dropout_seed_tensor must be null"));
}

TEST_F(CApi, AnInt8CacheNeedsItsScalesAndFiniteTokens) {
  std::array<std::int8_t, 2> bytes{};
  const gatherops_tensor k_cache{bytes.data(), GATHEROPS_INT8, 4, {1, 1, 1, 1}};
  const gatherops_tensor v_cache{&bytes[1], GATHEROPS_INT8, 4, {1, 1, 1, 1}};
  const Both &k = floats({1, 1, 1}), &v = floats(k.shape());
  const double scale = 0.01;
  gatherops_write_kv_cache_args args{sizeof args, k, v, &k_cache, &v_cache, indices({1}, {0})};
  args.k_scale.all = &scale;
  EXPECT_TRUE(refused(gatherops_write_kv_cache(nullptr, &args), "v_scale must be given"));
  args.v_scale.all = &scale;
  *static_cast<float*>(v.data()) = INFINITY;
  EXPECT_TRUE(refused(gatherops_write_kv_cache(nullptr, &args), "v must be finite"));
  EXPECT_EQ(bytes[0], 0);
}

TEST_F(CApi, AWriteChoosesTheScalesOfTokens) {
  std::array<std::int8_t, 2> bytes{};
  const gatherops_tensor k_cache{bytes.data(), GATHEROPS_INT8, 4, {1, 1, 1, 1}};
  const gatherops_tensor v_cache{&bytes[1], GATHEROPS_INT8, 4, {1, 1, 1, 1}};
  const Both &k = floats({1, 1, 1}), &k_scale = floats(k.shape()), &v_scale = floats(k.shape());
  *static_cast<float*>(k.data()) = -254;
  gatherops_write_kv_cache_args args{sizeof args, k, k, &k_cache, &v_cache, indices({1}, {0})};
  args.k_scale.each = k_scale;
  EXPECT_TRUE(refused(gatherops_write_kv_cache(nullptr, &args), "v_scale"));
  args.v_scale.each = v_scale;
  EXPECT_EQ(gatherops_write_kv_cache(nullptr, &args), GATHEROPS_OK);
  EXPECT_EQ(bytes[1], -127);
  EXPECT_EQ(*static_cast<float*>(v_scale.data()), 2);
}

TEST_F(CApi, MergingAttention) {
  const Dims rows{3, 4};
  const Both &a = floats(rows), &lse_a = floats({3}), &b = floats(rows), &lse_b = floats({3});
  const Both &out = floats(rows), &lse = floats({3}), &d_a = floats(rows), &d_b = floats(rows);
  const Both &d_lse_a = floats({3}), &d_lse_b = floats({3});
  const gatherops_merge_attention_args args{sizeof args, a, lse_a, b, lse_b, out, lse};
  expect_alike([&] { return gatherops_merge_attention(nullptr, &args); },
               [&] { merge_attention({}, a, lse_a, b, lse_b, out, lse); });
  const gatherops_merge_attention_args to{sizeof to, d_a, d_lse_a, d_b, d_lse_b, out, lse};
  expect_alike([&] { return gatherops_merge_attention_backward(nullptr, &args, &to); },
               [&] {
                 merge_attention_backward({}, a, lse_a, b, lse_b, {out, lse},
                                          {d_a, d_lse_a, d_b, d_lse_b});
               });
}

TEST_F(CApi, RotaryEmbedding) {
  const Both &table = floats({5, 4}), &q = floats({2, 2, 4}), &k = floats({2, 1, 4});
  const Both &rotated = floats(q.shape()), &positions = indices({2}, {4, 1});
  const Both &cos = floats({2, 4}), &sin = floats({2, 4});
  const double base = 100, scale = 2;
  const gatherops_rope_table_args fill{sizeof fill, table, &base, nullptr, &scale};
  expect_alike([&] { return gatherops_rope_table(nullptr, &fill); },
               [&] { rope_table({}, table, {.base = base, .scale = scale}); });
  gatherops_rope_args args{.struct_size = sizeof args,
                           .q = q,
                           .k = k,
                           .q_out = rotated,
                           .positions = positions,
                           .table = table,
                           .interleaved = 1};
  expect_alike(
      [&] { return gatherops_rope(nullptr, &args); },
      [&] { rope({}, {q, rotated}, Rotation(k), positions, table, {.interleaved = true}); });
  args = {
      .struct_size = sizeof args, .q = q, .cos = cos, .sin = sin, .backward = 1, .per_channel = 1};
  expect_alike([&] { return gatherops_apply_rope(nullptr, &args); },
               [&] { apply_rope({}, Rotation(q), {}, cos, sin, {false, true, true}); });
}

TEST_F(CApi, SparseConvolutionAndPooling) {
  const Both& coords = indices({3, 2}, {0, 1, 0, 2, 0, 7});
  const std::int64_t grid = 9, three = 3, two = 2, one = 1;
  const gatherops_kernel_map_args window{sizeof window, coords,    {&grid, 1},
                                         {&three, 1},   {&two, 1}, {&one, 1}};
  const sparse::KernelMap map = sparse::kernel_map({}, coords, {grid}, {{3}, {2}, {1}}).inverse();
  std::array<gatherops_kernel_map*, 3> maps{};
  ASSERT_EQ(gatherops_kernel_map_create(nullptr, &window, maps.data()), GATHEROPS_OK);
  ASSERT_EQ(gatherops_kernel_map_inverse(maps[0], &maps[1]), GATHEROPS_OK);
  ASSERT_EQ(gatherops_kernel_map_tiled(nullptr, maps[1], &maps[2]), GATHEROPS_OK);
  gatherops_kernel_map_info info{sizeof info};
  ASSERT_EQ(gatherops_kernel_map_describe(maps[2], &info), GATHEROPS_OK);
  EXPECT_EQ((std::array{info.num_in, info.num_out, info.num_pairs, info.kernel_size.values[0],
                        info.out_shape.values[0]}),
            (std::array<Index, 5>{4, 3, 5, 3, 9}));
  EXPECT_EQ(static_cast<const Index*>(info.out_coords.data)[5], 7);

  const Both &x = floats({4, 4}), &weight = floats({3, 2, 4}), &bias = floats({4});
  const Both &output = floats({3, 4}), &residual = floats({3, 4}), &d_x = floats(x.shape());
  const Both &d_weight = floats(weight.shape()), &d_bias = floats({4});
  gatherops_sparse_conv_args conv{sizeof conv, x, weight, maps[2], output, bias, residual, 2, 1};
  expect_alike([&] { return gatherops_sparse_conv(nullptr, &conv); },
               [&] {
                 sparse::conv({}, x, weight, map, output,
                              {bias, residual, sparse::Activation::kRelu, 2});
               });
  const gatherops_sparse_conv_gradients to{sizeof to, output, d_x, d_weight, d_bias};
  EXPECT_TRUE(refused(gatherops_sparse_conv_backward(nullptr, &conv, &to), "relu must be 0"));
  conv.relu = 0;
  expect_alike(
      [&] { return gatherops_sparse_conv_backward(nullptr, &conv, &to); },
      [&] { sparse::conv_backward({}, x, weight, map, output, {d_x, d_weight, d_bias, 2}); });
  for (const bool maximum : {false, true}) {
    const gatherops_sparse_pool_args pool{sizeof pool, x, maps[2], output, maximum};
    const gatherops_sparse_pool_gradients back{sizeof back, output, d_x};
    expect_alike([&] { return gatherops_sparse_pool(nullptr, &pool); },
                 [&] { (maximum ? sparse::max_pool : sparse::avg_pool)({}, x, map, output); });
    expect_alike([&] { return gatherops_sparse_pool_backward(nullptr, &pool, &back); },
                 [&] {
                   maximum ? sparse::max_pool_backward({}, x, map, output, d_x)
                           : sparse::avg_pool_backward({}, map, output, d_x);
                 });
  }
  for (gatherops_kernel_map* each : maps) gatherops_kernel_map_release(each);
}

TEST_F(CApi, PairsAndVoxels) {
  const std::int64_t two = 2;
  const gatherops_pairs_args pairs{
      sizeof pairs, indices({2}, {0, 4}), indices({2}, {1, 1}), indices({2}, {0, 1}), 5, 3,
      {&two, 1}};
  gatherops_kernel_map* map = nullptr;
  gatherops_kernel_map_info info{sizeof info};
  ASSERT_EQ(gatherops_kernel_map_from_pairs(nullptr, &pairs, &map), GATHEROPS_OK);
  ASSERT_EQ(gatherops_kernel_map_describe(map, &info), GATHEROPS_OK);
  EXPECT_EQ((std::array<Index, 4>{info.num_in, info.num_out, info.num_pairs, info.out_coords.rank}),
            (std::array<Index, 4>{5, 3, 2, 0}));
  gatherops_kernel_map_release(map);

  const Both& points = floats({20, 4});
  const gatherops_voxelize_args args{sizeof args, points, {0.5, 0.25, 1}, {0, 0, 0, 1, 1, 1}, &two};
  gatherops_voxels voxels{sizeof voxels};
  ASSERT_EQ(gatherops_voxelize(nullptr, &args, &voxels), GATHEROPS_OK);
  const sparse::Voxels expected =
      sparse::voxelize({}, points, {{0.5, 0.25, 1}, {0, 0, 0, 1, 1, 1}, 2});
  EXPECT_TRUE(same(voxels.features, expected.features) && same(voxels.coords, expected.coords));
  EXPECT_TRUE(same(voxels.counts, expected.counts) &&
              same(voxels.point_to_voxel, expected.point_to_voxel));
  gatherops_voxels_release(&voxels);
  gatherops_voxels_release(&voxels);
}

TEST_F(CApi, Boxes) {
  const Both& a = floats({6, 5});
  const gatherops_boxes_overlap_args pairs{sizeof pairs, a, floats({2, 5}), floats({6, 2})};
  expect_alike([&] { return gatherops_boxes_iou(nullptr, &pairs); },
               [&] { boxes::iou({}, a, view(pairs.b), view(pairs.output)); });
  expect_alike([&] { return gatherops_boxes_intersection(nullptr, &pairs); },
               [&] { boxes::intersection({}, a, view(pairs.b), view(pairs.output)); });

  const Both& cloud = floats({9, 2});
  gatherops_boxes_contains_args inside{sizeof inside, a, cloud, unwritten({9}), 0.1};
  expect_alike([&] { return gatherops_boxes_first_containing(nullptr, &inside); },
               [&] { boxes::first_containing({}, a, cloud, view(inside.output), 0.1); });
  std::array<std::array<bool, 54>, 2> flags{};
  const gatherops_tensor table{flags[0].data(), GATHEROPS_BOOL, 2, {9, 6}};
  inside.output = &table;
  ASSERT_EQ(gatherops_boxes_contains(nullptr, &inside), GATHEROPS_OK);
  boxes::contains({}, a, cloud, {flags[1].data(), {9, 6}}, 0.1);
  EXPECT_EQ(flags[0], flags[1]);

  const std::int64_t most = 3;
  const Both& labels = indices({6}, {0, 0, 0, 1, 1, 1});
  const gatherops_boxes_nms_args args{sizeof args, a, floats({6}), 0.05, labels, &most};
  gatherops_results kept{sizeof kept};
  ASSERT_EQ(gatherops_boxes_nms(nullptr, &args, &kept), GATHEROPS_OK);
  EXPECT_TRUE(same(kept.tensors[0], boxes::nms({}, a, view(args.scores), 0.05, {labels, most})));
  gatherops_results_release(&kept);
  gatherops_results_release(&kept);
}

TEST_F(CApi, Points) {
  const Both& cloud = floats({20, 3});
  const Both& queries = floats({4, 3});
  const Both& rows = unwritten({4, 3});
  const Both& ends = indices({3}, {0, 8, 20});
  const Both& query_ends = indices({3}, {0, 1, 4});
  const gatherops_points_knn_args near{sizeof near,    cloud, queries,   rows,
                                       floats({4, 3}), ends,  query_ends};
  expect_alike(
      [&] { return gatherops_points_knn(nullptr, &near); },
      [&] { points::knn({}, cloud, queries, rows, view(near.distances), {ends, query_ends}); });
  const gatherops_points_ball_query_args ball{sizeof ball, cloud, queries, rows,
                                              0.9,         0.3,   ends,    query_ends};
  expect_alike(
      [&] { return gatherops_points_ball_query(nullptr, &ball); },
      [&] { points::ball_query({}, cloud, queries, {0.9, 0.3}, rows, {ends, query_ends}); });
  const gatherops_farthest_points_args far{sizeof far, cloud, unwritten({2, 5}), ends};
  expect_alike([&] { return gatherops_farthest_points(nullptr, &far); },
               [&] { points::farthest_points({}, cloud, view(far.rows), ends); });
}

TEST_F(CApi, Lookups) {
  const Both& coords = indices({3, 2}, {0, 1, 0, 2, 0, 1});
  const Both& others = indices({2, 2}, {0, 2, 5, 5});
  const gatherops_sparse_find_args find{sizeof find, coords, others, unwritten({2})};
  expect_alike([&] { return gatherops_sparse_find(nullptr, &find); },
               [&] { sparse::find({}, coords, others, view(find.rows)); });
  gatherops_results results{sizeof results};
  ASSERT_EQ(gatherops_sparse_unique(nullptr, coords, &results), GATHEROPS_OK);
  const auto [first_rows, inverse] = sparse::unique({}, coords);
  EXPECT_TRUE(same(results.tensors[0], first_rows) && same(results.tensors[1], inverse));
  gatherops_results_release(&results);

  const Both& values = floats({3, 4});
  const Both& table = floats({2, 4});
  const gatherops_sparse_add_args add{sizeof add, values, coords, table, others};
  ASSERT_EQ(gatherops_sparse_add(nullptr, &add, &results), GATHEROPS_OK);
  const sparse::SparseSum sum = sparse::add({}, {values, coords}, sparse::Addend{table, others});
  EXPECT_TRUE(same(results.tensors[0], sum.features) && same(results.tensors[1], sum.coords) &&
              same(results.tensors[2], sum.inverse));
  gatherops_results_release(&results);

  const Both& rows = indices({3}, {1, 0, 1});
  const Both& weights = floats({3});
  const gatherops_sparse_gather_args gather{sizeof gather, table, rows, values, weights};
  expect_alike([&] { return gatherops_sparse_gather(nullptr, &gather); },
               [&] { sparse::gather({}, table, {rows, weights}, values); });
  constexpr auto kMin = sparse::Reduction::kMin;
  gatherops_sparse_scatter_args args{sizeof args, values, rows, table, weights, GATHEROPS_MIN};
  expect_alike([&] { return gatherops_sparse_scatter(nullptr, &args); },
               [&] { sparse::scatter({}, values, {rows, weights}, table, kMin); });
  const gatherops_sparse_scatter_gradients to{sizeof to, table, floats({3, 4}), floats({3})};
  expect_alike([&] { return gatherops_sparse_scatter_backward(nullptr, &args, &to); },
               [&] {
                 sparse::scatter_backward({}, values, {rows, weights}, table,
                                          {view(to.values), view(to.weights)}, kMin);
               });
  args.weights = nullptr;
  expect_alike([&] { return gatherops_sparse_global_pool(nullptr, &args); },
               [&] { sparse::global_pool({}, values, rows, table, kMin); });
  args.reduce = 256;
  EXPECT_TRUE(refused(gatherops_sparse_scatter(nullptr, &args), "args.reduce"));
}

TEST_F(CApi, TakesStructsFromOlderAndNewerReleases) {
  const Both& table = floats({3, 2});
  const double base = -1;
  struct {
    gatherops_rope_table_args known;
    std::int64_t later;
  } args{{offsetof(gatherops_rope_table_args, base), table, &base}, 0};
  EXPECT_EQ(gatherops_rope_table(nullptr, &args.known), GATHEROPS_OK);
  args.known = {sizeof args, table};
  EXPECT_EQ(gatherops_rope_table(nullptr, &args.known), GATHEROPS_OK);
  args.later = 1;
  EXPECT_TRUE(refused(gatherops_rope_table(nullptr, &args.known), "from a later release"));
  args.known.struct_size = 0;
  EXPECT_TRUE(refused(gatherops_rope_table(nullptr, &args.known), "struct_size set, got 0"));
}

TEST_F(CApi, TurnsEveryFailureIntoAStatus) {
  gatherops_tensor table = floats({3, 2}).raw;
  gatherops_rope_table_args args{sizeof args};
  EXPECT_TRUE(refused(gatherops_rope_table(nullptr, nullptr), "args must not be null"));
  EXPECT_TRUE(refused(gatherops_rope_table(nullptr, &args),
                      "gatherops_rope_table: args.table must not be null"));
  args.table = &table;
  for (const std::int32_t dtype : {4, 256, -1}) {
    table.dtype = dtype;
    EXPECT_TRUE(refused(gatherops_rope_table(nullptr, &args), "table must", GATHEROPS_BAD_DTYPE));
  }
  table.dtype = GATHEROPS_FLOAT32;
  table.rank = 9;
  EXPECT_TRUE(refused(gatherops_rope_table(nullptr, &args), "rank from 0 to 8, got 9"));
  gatherops_thread_pool* pool = nullptr;
  EXPECT_TRUE(refused(gatherops_thread_pool_create(0, &pool), "got 0"));
}

TEST_F(CApi, RunsOnTheCallersThreadsAndTakesStrides) {
  const Both &q = floats({1, 64, 4, 32}), &output = floats(q.shape());
  const std::array<std::int64_t, 4> by_head{0, 32, 2048, 1};
  gatherops_tensor k = q.raw;
  k.strides = by_head.data();
  const gatherops_attention_args args{sizeof args, q, &k, q, output};
  const auto in_cpp = [&] {
    attention({}, q, {q.data(), q.dtype(), q.shape(), Dims(by_head)}, q, output);
  };
  int most_jobs = 0;
  const gatherops_run_jobs run = [](void* user, int count, gatherops_job job, void* state) {
    *static_cast<int*>(user) = std::max(*static_cast<int*>(user), count);
    for (int i = 0; i < count; ++i) job(state, i);
  };
  gatherops_context context{sizeof context, nullptr, run, &most_jobs, 3};
  expect_alike([&] { return gatherops_attention(&context, &args); }, in_cpp);
  EXPECT_GT(most_jobs, 1);

  context.run_jobs = [](void*, int, gatherops_job, void*) { throw std::bad_alloc(); };
  EXPECT_TRUE(refused(gatherops_attention(&context, &args), "memory", GATHEROPS_OUT_OF_MEMORY));
  context = {.struct_size = sizeof context, .kernels = "no_such"};
  EXPECT_TRUE(refused(gatherops_attention(&context, &args), "got 'no_such'"));
  context.kernels = nullptr;
  ASSERT_EQ(gatherops_thread_pool_create(2, &context.pool), GATHEROPS_OK);
  EXPECT_EQ(gatherops_attention(&context, &args), GATHEROPS_OK);
  gatherops_thread_pool_release(context.pool);
}

}  // namespace
}  // namespace gatherops
