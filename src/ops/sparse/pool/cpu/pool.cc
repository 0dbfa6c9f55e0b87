// Pooling and its gradients. In each, a task owns a block of target positions and visits their
// pairs by tap, so nothing is scattered and the order of a sum is fixed.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sparse/pool/cpu/pool.cc"
#include <hwy/foreach_target.h>

#include <algorithm>

#include "core/config.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/sparse/pool/problem.h"
#include "simd/gather-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

constexpr Index kBlock = 256;
constexpr Index kBatchPairs = 32;

/// One pair on its way into a block.
struct Visit {
  Index tap;
  Index pair;
  Index earlier;  ///< How many pairs its target has had.
  const float* source;
  float* target;
};

/// Calls `add(visit)` for each pair, on target rows that start as zeros, and then
/// `finish(positions, rows, counts)` for each block.
template <class Add, class Finish>
void for_each_block(const Context& context, const Pairs& pairs, const Rows& sources, const Add& add,
                    const Finish& finish) {
  const Index stride = round_up(sources.columns, kLanes);
  const Index block = pairs.block_rows(kBlock);
  const Index floats = (block + kBatchPairs) * stride;
  const int threads = static_cast<int>(
      std::min<Index>(useful_threads(context, 4.0 * static_cast<double>(pairs.count * stride)),
                      ceil_div(pairs.num_targets, task_size(block))));
  const Scratch<Index> all_counts(context, threads * block);
  const Scratch<float> memory(context, threads * floats);
  parallel_ranges(
      context, threads, pairs.num_targets, task_size(block),
      [&](int worker, Range positions) HWY_ATTR {
        float* const staged = &memory[worker * floats];
        float* const rows = staged + kBatchPairs * stride;
        Index* const counts = &all_counts[worker * block];
        std::fill_n(counts, positions.size(), 0);
        std::fill_n(rows, positions.size() * stride, 0.0F);
        for (Index tap = 0; tap < pairs.taps; ++tap) {
          for (const auto [first, end] : Parts(pairs.find(tap, positions), kBatchPairs)) {
            const Index count = end - first;
            gather_rows(sources, pairs.source_rows, pairs.sources + first, count, staged, stride);
            for (Index i = 0; i < count; ++i) {
              const Index row = pairs.targets[first + i] - positions.begin;
              add(Visit{tap, first + i, counts[row]++, staged + i * stride, rows + row * stride});
            }
          }
        }
        finish(positions, rows, counts);
      });
}

/// A tie keeps the earlier tap, and the first NaN stays.
HWY_INLINE hn::Mask<FloatTag> beats(const Visit& visit, Floats candidate, Floats best) {
  if (visit.earlier == 0) return hn::FirstN(kFloats, kLanes);
  return hn::Not(hn::Or(hn::Le(candidate, best), hn::IsNaN(best)));
}

auto writer_to(const MutableRows& to, const Pairs& pairs) {
  return [&](Range positions, const float* rows, const auto&) HWY_ATTR {
    scatter_rows(rows, round_up(to.columns, kLanes), to, pairs.target_rows + positions.begin,
                 positions.size());
  };
}

void pool(const Context& context, const PoolProblem& problem) {
  const Index stride = round_up(problem.output.columns, kLanes);
  const auto add = [&](const Visit& visit) HWY_ATTR {
    for (Index c = 0; c < stride; c += kLanes) {
      const Floats x = load(visit.source + c);
      const Floats old = load(visit.target + c);
      store(problem.maximum ? hn::IfThenElse(beats(visit, x, old), x, old) : hn::Add(old, x),
            visit.target + c);
    }
  };
  const auto finish = [&](Range positions, float* rows, const auto& counts) HWY_ATTR {
    for (Index row = 0; row < positions.size() && !problem.maximum; ++row) {
      const Floats count = hn::Set(kFloats, static_cast<float>(std::max<Index>(counts[row], 1)));
      for (float* at = rows + row * stride; at < rows + (row + 1) * stride; at += kLanes) {
        store(hn::Div(load(at), count), at);
      }
    }
    writer_to(problem.output, problem.pairs)(positions, rows, counts);
  };
  for_each_block(context, problem.pairs, problem.features, add, finish);
}

void average_gradient(const Context& context, const PoolGradientProblem& problem) {
  const Index stride = round_up(problem.gradient.columns, kLanes);
  const Pairs& pairs = problem.backward;
  const Scratch<Index> counts(context, pairs.num_sources, 0);
  for (Index pair = 0; pair < pairs.count; ++pair) ++counts[pairs.sources[pair]];
  const auto add = [&](const Visit& visit) HWY_ATTR {
    const Floats share =
        hn::Set(kFloats, 1 / static_cast<float>(counts[pairs.sources[visit.pair]]));
    for (Index c = 0; c < stride; c += kLanes) {
      store(hn::MulAdd(load(visit.source + c), share, load(visit.target + c)), visit.target + c);
    }
  };
  for_each_block(context, pairs, problem.grad_output, add, writer_to(problem.gradient, pairs));
}

void max_gradient(const Context& context, const PoolGradientProblem& problem,
                  const Rows& features) {
  const Index stride = round_up(problem.gradient.columns, kLanes);
  // For each output position, the tap that won each channel, and then the input's position.
  const Scratch<Row> winners(context, problem.forward.num_targets * 2 * stride, -1);
  const auto compete = [&](const Visit& visit) HWY_ATTR {
    Row* const taps = &winners[problem.forward.targets[visit.pair] * (2 * stride)];
    const Ints tap = hn::Set(kInts, static_cast<Row>(visit.tap));
    const Ints input = hn::Set(kInts, problem.forward.sources[visit.pair]);
    for (Index c = 0; c < stride; c += kLanes) {
      const Floats x = load(visit.source + c);
      const Floats best = load(visit.target + c);
      const auto wins = beats(visit, x, best);
      store(hn::IfThenElse(wins, x, best), visit.target + c);
      for (const auto& [value, at] :
           {std::pair(&tap, taps + c), std::pair(&input, taps + stride + c)}) {
        const Ints old = hn::LoadU(kInts, at);
        hn::StoreU(hn::IfThenElse(hn::RebindMask(kInts, wins), *value, old), kInts, at);
      }
    }
  };
  for_each_block(context, problem.forward, features, compete, [](auto&&...) {});

  const Pairs& pairs = problem.backward;
  const auto collect = [&](const Visit& visit) HWY_ATTR {
    const Index pair = visit.pair;
    if (pair > pairs.tap_starts[visit.tap] && pairs.sources[pair] == pairs.sources[pair - 1] &&
        pairs.targets[pair] == pairs.targets[pair - 1]) {
      return;  // A repeated pair wins only once.
    }
    const Row* const taps = &winners[pairs.sources[pair] * (2 * stride)];
    const Ints tap = hn::Set(kInts, static_cast<Row>(visit.tap));
    const Ints input = hn::Set(kInts, pairs.targets[pair]);
    for (Index c = 0; c < stride; c += kLanes) {
      const auto won = hn::And(hn::Eq(hn::LoadU(kInts, taps + c), tap),
                               hn::Eq(hn::LoadU(kInts, taps + stride + c), input));
      const Floats share = hn::IfThenElseZero(hn::RebindMask(kFloats, won), load(visit.source + c));
      store(hn::Add(load(visit.target + c), share), visit.target + c);
    }
  };
  for_each_block(context, pairs, problem.grad_output, collect, writer_to(problem.gradient, pairs));
}

void gradient(const Context& context, const PoolGradientProblem& problem) {
  problem.max_of ? max_gradient(context, problem, *problem.max_of)
                 : average_gradient(context, problem);
}

}  // namespace
}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::sparse {

void pool_simd(const Context& context, const PoolProblem& problem, const Config& /*config*/) {
  GATHEROPS_DISPATCH(context.cpu_backend, pool)(context, problem);
}

void pool_gradient_simd(const Context& context, const PoolGradientProblem& problem,
                        const Config& /*config*/) {
  GATHEROPS_DISPATCH(context.cpu_backend, gradient)(context, problem);
}

}  // namespace gatherops::sparse
#endif
