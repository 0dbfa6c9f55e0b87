// What only a C++ caller can see. The conformance suites check the numbers.

#include "gatherops/attention.h"

#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "conformance/harness.h"
#include "conformance/random.h"
#include "core/arithmetic.h"
#include "expect_error.h"
#include "frontend/dispatcher.h"
#include "gatherops/rope.h"
#include "meter.h"
#include "ops/attention/cpu/choose.h"

namespace gatherops {
namespace {

/// Causal attention for one head of 16 on zeros, which all keys share.
Meter attend(Index queries, Index keys, int threads) {
  constexpr Index kChannels = 16;
  const std::array<float, kChannels> zeros{};
  const auto input = [&](Index tokens) {
    return TensorView(zeros.data(), {1, tokens, 1, kChannels}, {0, 0, 0, 1});
  };
  std::vector<float> output(queries * kChannels);
  Meter meter;
  meter.threads = threads;
  attention({.executor = &meter, .allocator = &meter}, input(queries), input(keys), input(keys),
            {output.data(), {1, queries, 1, kChannels}},
            {.causal = true, .window = {.left = queries > 100 ? 50 : keys}});
  return meter;
}

TEST(Attention, OneLongSequenceOfOneHeadUsesEveryThread) {
  for (const Index queries : {1, 20}) EXPECT_EQ(attend(queries, 16'384, 16).job_counts.at(0), 16);
}

TEST(Attention, ScratchDoesNotGrowWithTheSequence) {
  const std::size_t peak = attend(32'768, 32'768, 1).peak;
  EXPECT_GT(peak, 0);
  EXPECT_LT(peak, 1'000'000);
}

// The front end asks for one dtype, so this goes past it.
TEST(Attention, CpuKernelsKeepTheTypesOfQTheCacheAndTheOutputApart) {
  conformance::Random random(0);
  const Dims queries{1, 3, 2, 72};
  const Dims keys{1, 40, 1, 72};
  const auto call = [](const Context& context, std::span<const MutableTensorView> views) {
    const Checker check("attention");
    Dispatcher(check, context)
        .run(gatherops::attend::kCpuAttention, {2,
                                                1,
                                                72,
                                                72,
                                                HeadRows(views[0]),
                                                HeadRows(views[1]),
                                                HeadRows(views[2]),
                                                MutableHeadRows(views[3]),
                                                {},
                                                {},
                                                {{.queries = 3, .keys = 40}}});
  };
  const conformance::Case mixed{"mixed types",
                                {{"q", DType::kFloat32, queries, {}, random.reals(queries, -1, 1)},
                                 {"k", DType::kBFloat16, keys, {}, random.reals(keys, -1, 1)},
                                 {"v", DType::kBFloat16, keys, {}, random.reals(keys, -1, 1)},
                                 {"output", DType::kFloat16, queries}},
                                call};
  const std::vector<conformance::Verdict> verdicts = run_case(mixed);
  for (const conformance::Verdict& verdict : verdicts) EXPECT_EQ(verdict.failure, "");
  EXPECT_EQ(verdicts[0].kernels,
            (std::set<std::string_view>{"attention_decode", "attention_prefill"}));
}

TEST(Attention, ThePagedCallMustBeToldWhetherItIsCausal) {
  const float one = 1;
  const std::array<int, 2> zero_and_one{0, 1};
  const TensorView cache(&one, {1, 1, 1, 1});
  const PagedKv kv{cache, cache, {zero_and_one.data(), {1, 1}}, {&zero_and_one[1], {1}}};
  float output = 0;
  const auto call = [&](const AttentionOptions& options) {
    paged_attention({}, {&one, {1, 1, 1}}, kv, std::nullopt, {&output, {1, 1, 1}}, options);
  };
  EXPECT_TRUE(fails_with("paged_attention: causal must be given", [&] { call({}); }));
  call({.causal = true});
  EXPECT_EQ(output, 1);
}

TEST(Rope, RotatesInPlaceButNotOntoAShiftedInput) {
  std::array<float, 4> table{};
  rope_table({}, {table.data(), {2, 2}});
  std::array q{1.0F, 0.0F, 0.0F};
  const int position = 1;
  const MutableTensorView front(q.data(), {1, 2});
  const auto call = [&](const Rotation& rotation) {
    rope({}, rotation, std::nullopt, {&position, Dims{}}, {table.data(), {2, 2}});
  };
  EXPECT_TRUE(fails_with("q's output must not overlap q", [&] { call({front, {&q[1], {1, 2}}}); }));
  call(front);
  EXPECT_FLOAT_EQ(q[0], 0.54030231F);  // cos 1
  EXPECT_FLOAT_EQ(q[1], 0.84147098F);  // sin 1
}

}  // namespace
}  // namespace gatherops
