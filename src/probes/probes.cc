#include "probes/probes.h"

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "probes/probes.cc"
#include <hwy/foreach_target.h>

#include <array>
#include <numeric>
#include <vector>

#include "core/parallel.h"
#include "frontend/checker.h"
#include "simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::probes::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

template <std::size_t kCount>
HWY_INLINE float total(const std::array<Floats, kCount>& sums) {
  Floats all = hn::Zero(kFloats);
  HWY_UNROLL(16)
  for (const Floats sum : sums) all = hn::Add(all, sum);
  return hn::ReduceSum(kFloats, all);
}

/// `seed` and the distinct starting values keep the compiler from folding or merging the chains.
Flops multiply_add_on_one_thread(Index rounds, float seed) {
  constexpr int kChains = HWY_REGISTERS == 16 ? 12 : 16;
  std::array<Floats, kChains> chains;
  HWY_UNROLL(16)
  for (int i = 0; i < kChains; ++i) chains[i] = hn::Iota(kFloats, seed + static_cast<float>(i));
  const Floats factor = hn::Set(kFloats, 1 / (seed + 2));
  for (Index round = 0; round < rounds; ++round) {
    HWY_UNROLL(16)
    for (Floats& chain : chains) chain = hn::MulAdd(chain, factor, factor);
  }
  return {.count = 2.0 * kChains * kLanes * static_cast<double>(rounds), .checksum = total(chains)};
}

/// Several streams at once draw more from memory than one.
double read_on_one_thread(std::span<const float> data) {
  constexpr int kStreams = 4;
  const Index length = std::ssize(data) / (kStreams * kLanes) * kLanes;
  std::array<Floats, kStreams> sums;
  sums.fill(hn::Zero(kFloats));
  for (Index offset = 0; offset < length; offset += kLanes) {
    HWY_UNROLL(4)
    for (int i = 0; i < kStreams; ++i) sums[i] = hn::Add(sums[i], load(&data[i * length + offset]));
  }
  return std::accumulate(data.begin() + kStreams * length, data.end(), double{total(sums)});
}

}  // namespace
}  // namespace gatherops::probes::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::probes {
namespace {

/// The reference is scalar code for the baseline's instructions.
CpuBackend vector_backend(const Context& context) {
  const CpuBackend backend = Checker("probe").cpu_backend(context);
  return backend == CpuBackend::kReference ? CpuBackend::kBaseline : backend;
}

}  // namespace

Flops multiply_add(const Context& context, int threads, Index rounds) {
  auto* const probe = GATHEROPS_DISPATCH(vector_backend(context), multiply_add_on_one_thread);
  std::vector<Flops> results(threads);
  parallel_for(context, threads, threads, [&](int /*worker*/, Index task) {
    results[task] = probe(rounds, static_cast<float>(task));
  });
  Flops all{.count = 0, .checksum = 0};
  for (const Flops& result : results) {
    all.count += result.count;
    all.checksum += result.checksum;
  }
  return all;
}

double read(const Context& context, int threads, std::span<const float> data) {
  auto* const probe = GATHEROPS_DISPATCH(vector_backend(context), read_on_one_thread);
  std::vector<double> sums(threads);
  parallel_for(context, threads, threads, [&](int /*worker*/, Index task) {
    const std::size_t begin = data.size() * task / threads;
    sums[task] = probe(data.subspan(begin, data.size() * (task + 1) / threads - begin));
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace gatherops::probes
#endif
