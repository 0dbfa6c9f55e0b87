// Every option comes down to: channel = own * channel + cross * partner. A token's two rows of
// factors are laid out once and serve all its heads.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rope/cpu/rope.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <limits>

#include "core/config.h"
#include "core/scratch.h"
#include "core/workers.h"
#include "ops/rope/problem.h"
#include "simd/blocks-inl.h"
#include "simd/pairs-inl.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::rotary::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// For each of the R channels.
struct Factors {
  const float* own;
  const float* cross;
  Index pairs;
  bool interleaved;
  /// This many channels, of the row or of each half, are in the order of simd/pairs-inl.h.
  Index reordered;
};

HWY_INLINE Floats turn(const Factors& factors, Index channel, Floats own, Floats partner) {
  return hn::MulAdd(load(factors.cross + channel), partner,
                    hn::Mul(load(factors.own + channel), own));
}

/// Rotates the reordered channels of all heads. Rounding to bfloat16 takes so many instructions
/// that this loop has no time for the others' tails, or for a separate loop of prefetches.
template <bool kInterleaved>
HWY_NOINLINE void rotate_reordered(const Factors factors, const Rows input, const std::byte* ahead,
                                   const MutableRows output, Index heads) {
  using T = hwy::bfloat16_t;
  for (Index head = 0; head < heads; ++head) {
    const auto* const later = reinterpret_cast<const T*>(ahead + head * input.row_bytes);
    const auto* const from = reinterpret_cast<const T*>(input.data + head * input.row_bytes);
    auto* const to = reinterpret_cast<T*>(output.data + head * output.row_bytes);
    const auto write = [&](Index first, const Pair& own, const Pair& partner) HWY_ATTR {
      __builtin_prefetch(later + first);
      store_pair({turn(factors, first, own[0], partner[0]),
                  turn(factors, first + kLanes, own[1], partner[1])},
                 to + first);
    };
    for (Index first = 0; first < factors.reordered; first += kPairLanes) {
      const Pair x = load_pair(from + first);
      if constexpr (kInterleaved) {
        write(first, x, {x[1], x[0]});
      } else {
        const Pair y = load_pair(from + first + factors.pairs);
        write(first, x, y);
        write(first + factors.pairs, y, x);
      }
    }
  }
}

/// Rotates the channels that are not reordered.
template <class T>
HWY_INLINE void rotate_head(const Factors& factors, const T* from, T* to) {
  if (factors.interleaved) {
    for_each_vector({factors.reordered, 2 * factors.pairs}, [&](const auto& block) HWY_ATTR {
      const Floats both = block.load(from + block.first, 0);
      block.store(turn(factors, block.first, both, hn::Reverse2(kFloats, both)), to + block.first);
    });
    return;
  }
  for_each_vector({factors.reordered, factors.pairs}, [&](const auto& block) HWY_ATTR {
    const Index second = block.first + factors.pairs;
    const Floats x = block.load(from + block.first, 0);
    const Floats y = block.load(from + second, 0);
    block.store(turn(factors, block.first, x, y), to + block.first);
    block.store(turn(factors, second, y, x), to + second);
  });
}

bool is_contiguous(const Heads& heads) {
  return heads.input.token(0).column_bytes == nullptr &&
         heads.output.token(0).column_bytes == nullptr;
}

/// Factors::reordered. Strided heads are rotated in a float copy, whose order is that of memory.
Index reordered_channels(const Problem& problem) {
  const bool helps = problem.q.input.dtype() == DType::kBFloat16 && is_contiguous(problem.q) &&
                     (!problem.k || is_contiguous(*problem.k));
  const Index run = problem.options.interleaved ? 2 * problem.pairs : problem.pairs;
  return helps ? run - run % kPairLanes : 0;
}

/// Also clears the bits of any NaN that store_pair could not round.
void reorder(float* factors, Index count) {
  to_pair_order(DType::kBFloat16, factors, count);
  for (Index i = 0; i < count; i += kLanes) {
    const Floats factor = load(factors + i);
    const Floats nan = hn::Set(kFloats, std::numeric_limits<float>::quiet_NaN());
    store(hn::IfThenElse(hn::IsNaN(factor), nan, factor), factors + i);
  }
}

class Worker {
 public:
  Worker(const Context& context, const Problem& problem, Index task_tokens)
      : problem_(problem),
        task_tokens_(task_tokens),
        // Whole vectors may start at any channel, and an interleaved store is two long.
        stride_(round_up(2 * problem.pairs, kLanes) + 2 * kLanes),
        reordered_(reordered_channels(problem)),
        floats_(context, 5 * stride_, 0.0F) {}

  void run(Index task) {
    const Range tokens = nth_range(task, task_tokens_, problem_.tokens);
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const Factors factors = lay_out_factors(problem_.angle_row(token));
      const Index next = std::min(token + 1, problem_.tokens - 1);
      prefetch_row(problem_.cos.token(problem_.angle_row(next)));
      prefetch_row(problem_.sin.token(problem_.angle_row(next)));
      rotate(factors, problem_.q, token, next);
      if (problem_.k) rotate(factors, *problem_.k, token, next);
    }
  }

 private:
  [[nodiscard]] float* array(int which) const { return &floats_[which * stride_]; }

  [[nodiscard]] Factors lay_out_factors(Index row) const {
    const auto [interleaved, backward, per_channel] = problem_.options;
    const Index pairs = problem_.pairs;
    float* const cos = array(0);
    float* const sin = array(1);
    float* const own = per_channel ? cos : array(2);
    float* const cross = array(3);
    widen_rows(problem_.cos.token(row), 1, 0, cos, 0);
    widen_rows(problem_.sin.token(row), 1, 0, sin, 0);

    // The second halves go last, over what the first halves' whole vectors overran.
    for (Index half = 0; half < (interleaved ? 1 : 2); ++half) {
      for (Index i = 0; i < pairs; i += kLanes) {
        Floats first = load(sin + i);
        Floats second = per_channel ? load(sin + pairs + i) : first;
        if (per_channel && interleaved) hn::LoadInterleaved2(kFloats, sin + 2 * i, first, second);
        const Floats x_from_y = backward ? second : hn::Neg(first);
        const Floats y_from_x = backward ? hn::Neg(first) : second;
        if (interleaved) {
          hn::StoreInterleaved2(x_from_y, y_from_x, kFloats, cross + 2 * i);
          if (!per_channel)
            hn::StoreInterleaved2(load(cos + i), load(cos + i), kFloats, own + 2 * i);
        } else {
          store(half == 0 ? x_from_y : y_from_x, cross + half * pairs + i);
          if (!per_channel) store(load(cos + i), own + half * pairs + i);
        }
      }
    }
    for (Index half = 0; half < (interleaved ? 1 : 2); ++half) {
      reorder(own + half * pairs, reordered_);
      reorder(cross + half * pairs, reordered_);
    }
    return {.own = own,
            .cross = cross,
            .pairs = pairs,
            .interleaved = interleaved,
            .reordered = reordered_};
  }

  HWY_NOINLINE void rotate(const Factors factors, const Heads& heads, Index token,
                           Index next) const {
    const Rows input = heads.input.token(token);
    const Rows ahead = heads.input.token(next);
    const MutableRows output = heads.output.token(token);
    const Index count = heads.input.rows();
    const Index rotary_dim = 2 * factors.pairs;
    if (input.column_bytes == nullptr && output.column_bytes == nullptr) {
      if (factors.reordered > 0) {
        (factors.interleaved ? rotate_reordered<true>
                             : rotate_reordered<false>)(factors, input, ahead.data, output, count);
      }
      const bool has_more = factors.reordered < (factors.interleaved ? rotary_dim : factors.pairs);
      with_element_type(input.dtype, [&]<class T>(T) HWY_ATTR {
        for (Index head = 0; has_more && head < count; ++head) {
          prefetch_bytes(ahead.data + head * ahead.row_bytes, rotary_dim * sizeof(T));
          rotate_head(factors, reinterpret_cast<const T*>(input.data + head * input.row_bytes),
                      reinterpret_cast<T*>(output.data + head * output.row_bytes));
        }
      });
    } else {
      float* const staged = array(4);
      for (Index head = 0; head < count; ++head) {
        widen_rows(input.from_row(head).column_range(0, rotary_dim), 1, 0, staged, 0);
        rotate_head(factors, staged, staged);
        narrow_rows(staged, 0, output.from_row(head).column_range(0, rotary_dim), 1, 0);
      }
    }
    for (Index head = 0; head < count && !heads.in_place && rotary_dim < input.columns; ++head) {
      copy_columns(input, output, head, {.begin = rotary_dim, .end = input.columns});
    }
  }

  const Problem& problem_;
  Index task_tokens_;
  Index stride_;
  Index reordered_;
  Scratch<float> floats_;  // cos, sin, own, cross, and one strided head.
};

void run(const Context& context, const Problem& problem, const Config& config) {
  const Index task_tokens = config["task_tokens"];
  run_workers<Worker>(context, static_cast<int>(config["threads"]),
                      ceil_div(problem.tokens, task_tokens), problem, task_tokens);
}

}  // namespace
}  // namespace gatherops::rotary::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::rotary {

void rope_simd(const Context& context, const Problem& problem, const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, run)(context, problem, config);
}

}  // namespace gatherops::rotary
#endif
