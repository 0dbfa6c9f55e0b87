// What the choosers pick, for machines that need not be here.

#include <gtest/gtest.h>

#include <array>
#include <set>
#include <string>
#include <vector>

#include "core/text.h"
#include "expect_error.h"
#include "frontend/dispatcher.h"
#include "frontend/kernel_list.h"
#include "gatherops/gatherops.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"
#include "ops/deform_attn/cpu/choose.h"
#include "ops/deform_attn/cuda/choose.h"
#include "simd/dispatch.h"

namespace gatherops {

extern const simd::Chooser<int, int> kToy;

int toy_untried(const Context& /*context*/, const int& /*size*/, const Config& /*config*/) {
  return 1;
}
int toy_wide(const Context& /*context*/, const int& /*size*/, const Config& /*config*/) {
  return 2;
}
int toy_plain(const Context& /*context*/, const int& /*size*/, const Config& /*config*/) {
  return 3;
}

constinit const simd::Chooser<int, int> kToy{
    {GATHEROPS_KERNEL(kToy, toy_untried), .by_default = kOffByDefault},
    {GATHEROPS_KERNEL(kToy, toy_wide), .runs_on = simd::has_vectors,
     .supports = [](const int& size, const auto&) { return size % 2 == 0; },
     .by_default = [](const int& size, const auto&) { return size > 10; }},
    {GATHEROPS_KERNEL(kToy, toy_plain)},
};

namespace {

constexpr cuda::Capabilities kH100{
    .architecture = 90, .shared_bytes = 227 << 10, .processors = 132};
constexpr cuda::Capabilities kRtx3090{
    .architecture = 86, .shared_bytes = 99 << 10, .processors = 82};

template <class Chooser>
std::string chosen(const Chooser& chooser, const typename Chooser::Call& call,
                   const typename Chooser::Capabilities& machine,
                   const std::vector<std::string_view>& preferred = {}) {
  const auto [kernel, config] = chooser.choose(call, machine, preferred);
  return concat(kernel->name, " ", config);
}

/// A chooser reads no data.
MutableTensorView shaped(DType dtype, const Dims& shape) { return {nullptr, dtype, shape}; }

TEST(Chooser, TakesAPreferredKernelWhereverItAppliesAndElseTheFirstDefault) {
  const auto run = [](int size, const std::vector<std::string_view>& preferred,
                      CpuBackend instructions = CpuBackend::kAvx512) {
    return kToy.choose(size, {instructions, 1}, preferred).kernel->run({}, size, {});
  };
  EXPECT_EQ(run(12, {}), 2);
  EXPECT_EQ(run(13, {}), 3);
  EXPECT_EQ(run(2, {}), 3);
  EXPECT_EQ(run(2, {"toy_wide"}), 2);
  EXPECT_EQ(run(3, {"toy_wide"}), 3);
  EXPECT_EQ(run(12, {"toy_wide"}, CpuBackend::kReference), 3);
  EXPECT_EQ(run(12, {"rope_simd", "toy_untried"}), 1);
  EXPECT_EQ(run(12, {"toy_plain", "toy_untried"}), 3);
}

attend::Call dense_attention(DType dtype, Index queries, Index keys, Index head) {
  const MutableTensorView q = shaped(dtype, {1, queries, 32, head});
  const MutableTensorView kv = shaped(dtype, {1, keys, 8, head});
  return {.q = q, .k = kv, .v = kv, .output = q, .dense = true, .batch = 1};
}

TEST(CpuAttentionChooser, TakesBFloat16DotProductsUnaskedOnlyWhereTheyAreFast) {
  using simd::BFloat16;
  const auto name = [](DType dtype, Index queries, Precision precision, BFloat16 bfloat16,
                       const std::vector<std::string_view>& preferred = {}) {
    const MutableTensorView rows = shaped(dtype, {0, 0, 8, 64});
    const HeadRows input(rows);
    attend::Problem problem{8, 8, 64, 64, input, input, input, MutableHeadRows(rows)};
    problem.sequences = {{.queries = queries, .keys = 100}};
    problem.precision = precision;
    return attend::kCpuAttention.choose(problem, {CpuBackend::kAvx512, 1, bfloat16}, preferred)
        .kernel->name;
  };
  constexpr DType kData = DType::kBFloat16;
  EXPECT_EQ(name(kData, 25, Precision::kStrict, BFloat16::kFast), "attention_bf16");
  EXPECT_EQ(name(kData, 25, Precision::kFast, BFloat16::kFast), "attention_bf16_fast");
  EXPECT_EQ(name(kData, 16, Precision::kFast, BFloat16::kFast), "attention_decode");
  EXPECT_EQ(name(DType::kFloat16, 25, Precision::kFast, BFloat16::kFast), "attention_prefill");
  EXPECT_EQ(name(kData, 25, Precision::kFast, BFloat16::kSlow), "attention_prefill");
  const std::vector<std::string_view> both{"attention_bf16_fast", "attention_bf16"};
  EXPECT_EQ(name(kData, 25, Precision::kStrict, BFloat16::kSlow, both), "attention_bf16");
  EXPECT_EQ(name(kData, 25, Precision::kFast, BFloat16::kAbsent, both), "attention_prefill");
}

TEST(CudaAttentionChooser, ShapesTheFlashKernelForTheCall) {
  attend::Call call = dense_attention(DType::kBFloat16, 2048, 2048, 128);
  const auto starts = [&](std::string_view text) {
    const std::string choice = chosen(attend::kCudaAttention, call, kH100);
    return testing::AssertionResult(choice.starts_with(text)) << choice;
  };
  EXPECT_TRUE(starts("flash_sm80 head=128 tile_rows=128 tile_keys=64 split_queries=4 splits=1 "));
  call.softcap = 30;
  EXPECT_TRUE(starts("flash_sm80 head=128 tile_rows=64 tile_keys=64 "));
  call = dense_attention(DType::kFloat16, 1, 4096, 80);
  EXPECT_TRUE(starts("flash_sm80 head=128 tile_rows=16 tile_keys=32 split_queries=1 splits=16 "));
}

TEST(CudaAttentionChooser, SendsWhatFlashCannotTakeToTheSimtKernel) {
  const auto name = [](const attend::Call& call, const cuda::Capabilities& card) {
    return attend::kCudaAttention.choose(call, card).kernel->name;
  };
  attend::Call call = dense_attention(DType::kFloat16, 100, 100, 256);
  EXPECT_EQ(name(call, kRtx3090), "flash_sm80");
  EXPECT_EQ(name(call, {.architecture = 86, .shared_bytes = 64 << 10, .processors = 82}),
            "attention_simt");
  EXPECT_EQ(name(call, {.architecture = 75, .shared_bytes = 99 << 10, .processors = 40}),
            "attention_simt");
  call.k = call.v = shaped(DType::kBFloat16, call.k.shape());
  EXPECT_EQ(name(call, kH100), "attention_simt");
  EXPECT_EQ(name(dense_attention(DType::kFloat32, 100, 100, 64), kH100), "attention_simt");
  EXPECT_EQ(name(dense_attention(DType::kFloat16, 100, 100, 264), kH100), "attention_simt");
  EXPECT_EQ(name(dense_attention(DType::kFloat16, 100, 100, 60), kH100), "attention_simt");
}

TEST(CudaAttentionChooser, TakesTheHopperKernelsOnlyWhenAskedAndOnlyOnHopper) {
  const std::vector<std::string_view> asked{"flash_sm90", "flash_backward_sm90"};
  const auto name = [&](const attend::Call& call, const cuda::Capabilities& card = kH100) {
    return attend::kCudaAttention.choose(call, card, asked).kernel->name;
  };
  const auto backward = [&](const attend::Call& call) {
    return chosen(attend::kCudaAttentionBackward, attend::BackwardCall{call, call.q}, kH100, asked);
  };
  attend::Call call = dense_attention(DType::kBFloat16, 2048, 2048, 96);
  EXPECT_TRUE(chosen(attend::kCudaAttention, call, kH100).starts_with("flash_sm80"));
  EXPECT_TRUE(chosen(attend::kCudaAttention, call, kH100, asked)
                  .starts_with("flash_sm90 head=128 tile_rows=128 tile_keys=128 "));
  EXPECT_EQ(backward(call), "flash_backward_sm90 head=128");
  EXPECT_EQ(name(call, kRtx3090), "flash_sm80");
  EXPECT_EQ(name(call, {.architecture = 100, .shared_bytes = 227 << 10, .processors = 148}),
            "flash_sm80");
  call.softcap = 50;
  EXPECT_EQ(name(call), "flash_sm90");
  EXPECT_EQ(backward(call), "flash_backward_sm80 head=128");
  call.softcap = 1e6;
  EXPECT_EQ(name(call), "flash_sm80");
  call.softcap.reset();
  call.mask = shaped(DType::kBool, {1, 1, 1, 2048});
  EXPECT_EQ(name(call), "flash_sm80");
  EXPECT_EQ(name(dense_attention(DType::kFloat16, 1, 4096, 128)), "flash_sm80");
}

TEST(CudaAttentionChooser, PadsTheBackwardKernelsHeadsUpTo128) {
  const auto backward = [](DType dtype, Index head) {
    const attend::Call call = dense_attention(dtype, 100, 100, head);
    return chosen(attend::kCudaAttentionBackward, attend::BackwardCall{call, call.q}, kRtx3090);
  };
  EXPECT_EQ(backward(DType::kFloat16, 16), "flash_backward_sm80 head=32");
  EXPECT_EQ(backward(DType::kBFloat16, 72), "flash_backward_sm80 head=128");
  EXPECT_TRUE(backward(DType::kFloat16, 136).starts_with("attention_backward_simt"));
  EXPECT_TRUE(backward(DType::kFloat32, 64).starts_with("attention_backward_simt"));
}

TEST(DeformChoosers, NoPreferenceBringsFloatAtomicsIntoADeterministicCall) {
  const MutableTensorView value = shaped(DType::kFloat32, {1, 4, 8, 32});
  deform::BackwardCall call{
      {value, value, {}, value, value, {4}, SamplingMode::kDiscrete}, value, {}, false};
  const std::vector<std::string_view> atomic{"deform_backward_atomic"};
  EXPECT_EQ(chosen(deform::kCudaBackward, call, kH100), "deform_backward_atomic lanes=8 aligned=1");
  call.deterministic = true;
  EXPECT_EQ(chosen(deform::kCudaBackward, call, kH100, atomic),
            "deform_backward_fixed_point lanes=8 aligned=1");
}

/// Deformable DETR's, at 800 x 1333.
deform::BackwardCall detr_call(Index queries) {
  static constexpr std::array<Index, 8> kSides{100, 167, 50, 84, 25, 42, 13, 21};
  const MutableTensorView value = shaped(DType::kFloat16, {1, 22'223, 8, 32});
  const MutableTensorView locations = shaped(DType::kFloat32, {1, queries, 8, 4, 4, 2});
  const MutableTensorView weights = shaped(DType::kFloat32, {1, queries, 8, 4, 4});
  return {{value,
           {kSides.data(), {4, 2}},
           {},
           locations,
           weights,
           {4, 8, 12, 16},
           SamplingMode::kBilinear},
          shaped(DType::kFloat16, {1, queries, 8, 32}),
          {value, locations, weights},
          false};
}

TEST(DeformChoosers, ACardFillsWholeWavesAndTilesOnlyWhenResultsMustRepeat) {
  deform::BackwardCall call = detr_call(22'223);
  EXPECT_EQ(chosen(deform::kCudaForward, {call, shaped(DType::kFloat16, call.grad_output.shape())},
                   kH100),
            "deform_rows threads=1024 span=674 order=1");
  EXPECT_EQ(chosen(deform::kCudaBackward, call, kH100),
            "deform_backward_rows threads=768 span=674 order=1");
  call.deterministic = true;
  EXPECT_EQ(chosen(deform::kCudaBackward, call, kH100),
            "deform_backward_tiles threads=768 span=674 order=1");
  EXPECT_EQ(chosen(deform::kCudaBackward, detr_call(300), kH100),
            "deform_backward_strips threads=256 span=16 order=0");
}

TEST(DeformChoosers, OnlyWhatIsNotDenseGoesToTheGeneralKernel) {
  const auto name = [](const auto& change) {
    deform::BackwardCall call = detr_call(300);
    change(call);
    return deform::kCudaBackward.choose(call, kH100).kernel->name;
  };
  constexpr std::string_view kGeneral = "deform_backward_atomic";
  EXPECT_EQ(name([](auto& call) { call.mode = SamplingMode::kDiscrete; }), kGeneral);
  EXPECT_EQ(name([](auto& call) { call.point_ends = {4, 4, 12, 16}; }), kGeneral);
  EXPECT_EQ(name([](auto& call) { call.weights = shaped(DType::kFloat16, call.weights.shape()); }),
            "deform_backward_strips");
  EXPECT_EQ(name([](auto& call) {
              call.shapes = {nullptr, DType::kInt64, {4, 2}, {2, 1}, {DeviceType::kCuda}};
            }),
            "deform_backward_rows");
  static constexpr std::array<Index, 4> kReversed{5523, 1323, 273, 0};
  EXPECT_EQ(name([](auto& call) { call.starts = TensorView(kReversed.data(), {4}); }), kGeneral);
}

TEST(DeformChoosers, AnEncoderPacksItsHeadsAndADecoderDoesNot) {
  const auto choice = [](Index queries, const simd::Capabilities& cpu) {
    const HeadRows rows(shaped(DType::kFloat32, {0, 0, 8, 32}));
    const MutableHeadRows output(shaped(DType::kFloat32, {0, 0, 8, 32}));
    const deform::Problem problem{1, 20'000, 8, 32, queries, 16, {}, {}, rows, rows, rows};
    return chosen(deform::kCpuForward, {problem, output}, cpu);
  };
  EXPECT_EQ(choice(20'000, {CpuBackend::kAvx512, 64}), "deform_packed threads=64 parts=32");
  EXPECT_EQ(choice(300, {CpuBackend::kBaseline, 1}), "deform_in_place threads=1 parts=1");
  EXPECT_EQ(choice(300, {CpuBackend::kReference, 1}), "deform_reference ");
}

TEST(KernelNames, AreUniqueAndReadAsPeopleTypeThem) {
  std::set<std::string_view> names;
  for (const KernelInfo& kernel : list_kernels(CpuBackend::kBaseline, kH100)) {
    EXPECT_TRUE(names.insert(kernel.name).second) << kernel.name;
    EXPECT_EQ(kernels_named(kernel.name, "x"), std::vector{kernel.name});
  }
  EXPECT_EQ(kernels_named(" Flash_SM80 ,, rope_simd,", "x"),
            (std::vector<std::string_view>{"flash_sm80", "rope_simd"}));
}

TEST(KernelNames, InAContextChooseTheKernelOrFailBeforeAnythingIsWritten) {
  std::array<float, 2> q{1, 0};
  const std::array<float, 2> quarter_turn{0, 1};
  const auto rotate = [&](std::string_view kernels) {
    const KernelLog log;
    apply_rope({.cpu_backend = CpuBackend::kBaseline, .kernels = kernels},
               MutableTensorView(q.data(), {1, 2}), std::nullopt, {quarter_turn.data(), {1}},
               {&quarter_turn[1], {1}});
    return *log.chosen.begin();
  };
  EXPECT_TRUE(fails_with("apply_rope: context.kernels must name known kernels (deform_",
                         [&] { rotate("rope_simd,rope"); }));
  EXPECT_TRUE(fails_with("), got 'rope'", [&] { rotate("rope"); }));
  EXPECT_EQ(q, (std::array<float, 2>{1, 0}));
  EXPECT_EQ(rotate("rope_cuda"), "rope_simd");
  EXPECT_EQ(rotate("rope_cuda,rope_reference"), "rope_reference");
  EXPECT_EQ(q, (std::array<float, 2>{-1, 0}));
}

TEST(SimdChoose, HasNoCopyForABackEndThatItDoesNotKnow) {
  int copy = 0;
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  const auto unknown = static_cast<CpuBackend>(99);
  for (const CpuBackend backend :
       {CpuBackend::kAuto, CpuBackend::kReference, CpuBackend::kAvx512, unknown}) {
    EXPECT_THROW(simd::choose(backend, &copy, &copy, nullptr), std::logic_error);
  }
  EXPECT_EQ(simd::choose(CpuBackend::kAvx2, &copy + 1, &copy, nullptr), &copy);
}

}  // namespace
}  // namespace gatherops
