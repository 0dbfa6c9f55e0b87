// The C API on a GPU, on a stream of its own, must give what it gives on the CPU.

#include "gatherops/c_api.h"

#include <gtest/gtest.h>

#include <cmath>
#include <deque>
#include <functional>
#include <vector>

#include "mapped_tensors.h"
#include "softgpu.h"

// Leaving fields out is how the API is meant to be used.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace gatherops {
namespace {

/// The tensors and the context of one program, on one device.
class Program : MappedTensors {
 public:
  explicit Program(gatherops_device_type device) : device_(device) {
    if (device != GATHEROPS_CUDA) return;
    cudaStream_t stream = nullptr;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    context.stream = stream;
  }

  const gatherops_tensor* floats(const Dims& shape) {
    std::vector<float> values(element_count(shape));
    for (float& value : values) value = std::fabs(std::sin(static_cast<float>(++drawn_)));
    return described(floats_.emplace_back(tensor(shape, values)));
  }

  const gatherops_tensor* indices(const Dims& shape, const std::vector<Index>& values) {
    return described(tensor(shape, values));
  }

  [[nodiscard]] std::vector<float> all_floats() const {
    std::vector<float> all;
    for (const MutableTensorView& view : floats_) {
      const auto* const data = static_cast<const float*>(view.data());
      all.insert(all.end(), data, data + element_count(view.shape()));
    }
    return all;
  }

  gatherops_context context{.struct_size = sizeof context};

 private:
  const gatherops_tensor* described(const MutableTensorView& view) {
    gatherops_tensor raw{.data = view.data(),
                         .dtype = static_cast<std::int32_t>(view.dtype()),
                         .rank = view.rank(),
                         .device_type = device_};
    std::ranges::copy(view.shape(), raw.shape);
    return &tensors_.emplace_back(raw);
  }

  gatherops_device_type device_;
  int drawn_ = 0;
  std::vector<MutableTensorView> floats_;
  std::deque<gatherops_tensor> tensors_;
};

void succeeds(gatherops_status status) {
  EXPECT_EQ(status, GATHEROPS_OK) << gatherops_last_error();
}

void expect_as_on_the_cpu(const std::function<void(Program&)>& run) {
  Program cpu(GATHEROPS_CPU);
  Program gpu(GATHEROPS_CUDA);
  run(cpu);
  const std::uint64_t launches = softgpu::totals().launches;
  run(gpu);
  EXPECT_GT(softgpu::totals().launches, launches);
  succeeds(gatherops_synchronize(&gpu.context, 0));
  const std::vector<float> expected = cpu.all_floats();
  const std::vector<float> found = gpu.all_floats();
  ASSERT_EQ(found.size(), expected.size());
  for (std::size_t i = 0; i < found.size(); ++i) ASSERT_NEAR(found[i], expected[i], 2e-5) << i;
}

TEST(CApiOnAGpu, DeformableAttention) {
  expect_as_on_the_cpu([](Program& p) {
    const gatherops_deform_attn_args args{sizeof args,
                                          p.floats({1, 6, 2, 16}),
                                          p.indices({1, 2}, {2, 3}),
                                          p.floats({1, 3, 2, 1, 2, 2}),
                                          p.floats({1, 3, 2, 1, 2}),
                                          p.floats({1, 3, 32})};
    succeeds(gatherops_deform_attn(&p.context, &args));
    const gatherops_deform_attn_gradients to{sizeof to, args.output, p.floats({1, 6, 2, 16}),
                                             p.floats({1, 3, 2, 1, 2, 2}),
                                             p.floats({1, 3, 2, 1, 2})};
    succeeds(gatherops_deform_attn_backward(&p.context, &args, &to));
  });
}

TEST(CApiOnAGpu, Attention) {
  expect_as_on_the_cpu([](Program& p) {
    const Dims shape{1, 5, 2, 8};
    const gatherops_attention_args args{sizeof args, p.floats(shape), p.floats(shape),
                                        p.floats(shape), p.floats(shape)};
    succeeds(gatherops_attention(&p.context, &args));
    const gatherops_attention_gradients to{sizeof to,       p.floats(shape), nullptr,
                                           p.floats(shape), p.floats(shape), p.floats(shape)};
    succeeds(gatherops_attention_backward(&p.context, &args, &to));
  });
}

TEST(CApiOnAGpu, ADecodeStep) {
  expect_as_on_the_cpu([](Program& p) {
    const gatherops_rope_table_args table{.struct_size = sizeof table, .table = p.floats({4, 8})};
    succeeds(gatherops_rope_table(&p.context, &table));
    const Dims tokens{2, 1, 8};
    const gatherops_rope_args turn{.struct_size = sizeof turn,
                                   .q = p.floats(tokens),
                                   .k = p.floats(tokens),
                                   .positions = p.indices({2}, {3, 1}),
                                   .table = table.table};
    succeeds(gatherops_rope(&p.context, &turn));
    const gatherops_write_kv_cache_args write{.struct_size = sizeof write,
                                              .k = turn.k,
                                              .v = p.floats(tokens),
                                              .k_cache = p.floats({2, 4, 1, 8}),
                                              .v_cache = p.floats({2, 4, 1, 8}),
                                              .slots = p.indices({2}, {7, 1})};
    succeeds(gatherops_write_kv_cache(&p.context, &write));
    const gatherops_attention_args attend{.struct_size = sizeof attend,
                                          .q = turn.q,
                                          .k = write.k_cache,
                                          .v = write.v_cache,
                                          .output = p.floats(tokens),
                                          .block_table = p.indices({2, 1}, {1, 0}),
                                          .kv_lens = p.indices({2}, {4, 2})};
    succeeds(gatherops_paged_attention(&p.context, &attend));
  });
}

TEST(CApiOnAGpu, ASparseLayerOnVoxels) {
  expect_as_on_the_cpu([](Program& p) {
    const gatherops_voxelize_args cloud{
        sizeof cloud, p.floats({40, 4}), {0.25, 0.25, 0.25}, {0, 0, 0, 1, 1, 1}};
    gatherops_voxels voxels{sizeof voxels};
    succeeds(gatherops_voxelize(&p.context, &cloud, &voxels));
    const std::array<Index, 3> sizes{4, 4, 3};  // The first column serves as the batch.
    const gatherops_kernel_map_args window{
        sizeof window, &voxels.coords, {sizes.data(), 2}, {&sizes[2], 1}};
    gatherops_kernel_map* map = nullptr;
    succeeds(gatherops_kernel_map_create(&p.context, &window, &map));
    gatherops_kernel_map_info info{sizeof info};
    succeeds(gatherops_kernel_map_describe(map, &info));
    const gatherops_sparse_conv_args conv{sizeof conv, &voxels.features, p.floats({3, 3, 4, 2}),
                                          map, p.floats({info.num_out, 2})};
    succeeds(gatherops_sparse_conv(&p.context, &conv));
    const gatherops_sparse_conv_gradients to{sizeof to, p.floats({info.num_out, 2}),
                                             p.floats({info.num_in, 4}), p.floats({3, 3, 4, 2})};
    succeeds(gatherops_sparse_conv_backward(&p.context, &conv, &to));
    const gatherops_sparse_pool_args pool{sizeof pool, &voxels.features, map,
                                          p.floats({info.num_out, 4})};
    succeeds(gatherops_sparse_pool(&p.context, &pool));
    const std::uint64_t waits = softgpu::totals().waits;
    succeeds(gatherops_kernel_map_release_after(&p.context, map));
    EXPECT_EQ(softgpu::totals().waits, waits);
    gatherops_voxels_release(&voxels);
  });
}

TEST(CApiOnAGpu, ABadIndexIsAStatus) {
  Program p(GATHEROPS_CUDA);
  const gatherops_rope_args turn{.struct_size = sizeof turn,
                                 .q = p.floats({1, 1, 2}),
                                 .positions = p.indices({1}, {4}),
                                 .table = p.floats({4, 2})};
  succeeds(gatherops_rope(&p.context, &turn));
  EXPECT_EQ(gatherops_synchronize(&p.context, 0), GATHEROPS_BAD_VALUE);
  EXPECT_TRUE(std::string_view(gatherops_last_error()).starts_with("rope: positions must"));
  succeeds(gatherops_synchronize(&p.context, 0));
  EXPECT_EQ(gatherops_synchronize(&p.context, 99), GATHEROPS_BAD_VALUE);
}

}  // namespace
}  // namespace gatherops
