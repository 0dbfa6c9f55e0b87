// Every option comes down to: channel = own * channel + cross * partner. A token's two rows of
// factors are laid out once and serve all its heads.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rope/cpu.cc"
#include <hwy/foreach_target.h>

#include <algorithm>

#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/rope/problem.h"
#include "simd/blocks-inl.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::rotary::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

constexpr Index kTokensPerTask = 32;

/// For each of the R channels.
struct Factors {
  const float* own;
  const float* cross;
  Index pairs;
  bool interleaved;
};

template <class T>
HWY_INLINE void rotate_head(const Factors& factors, const T* from, T* to) {
  const auto turn = [&](Index channel, Floats own, Floats partner) HWY_ATTR {
    return hn::MulAdd(load(factors.cross + channel), partner,
                      hn::Mul(load(factors.own + channel), own));
  };
  if (factors.interleaved) {
    for_each_vector(2 * factors.pairs, [&](const auto& block) HWY_ATTR {
      const Floats both = block.load(from + block.first, 0);
      block.store(turn(block.first, both, hn::Reverse2(kFloats, both)), to + block.first);
    });
    return;
  }
  for_each_vector(factors.pairs, [&](const auto& block) HWY_ATTR {
    const Index second = block.first + factors.pairs;
    const Floats x = block.load(from + block.first, 0);
    const Floats y = block.load(from + second, 0);
    block.store(turn(block.first, x, y), to + block.first);
    block.store(turn(second, y, x), to + second);
  });
}

class Worker {
 public:
  Worker(const Context& context, const Problem& problem)
      : problem_(problem),
        // Whole vectors may start at any channel, and an interleaved store is two long.
        stride_(round_up(2 * problem.pairs, kLanes) + 2 * kLanes),
        floats_(context, 5 * stride_, 0.0F) {}

  void run(Index task) {
    const Index end = std::min((task + 1) * kTokensPerTask, problem_.tokens);
    for (Index token = task * kTokensPerTask; token < end; ++token) {
      const Factors factors = lay_out_factors(problem_.angle_row(token));
      const Index next = std::min(token + 1, problem_.tokens - 1);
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
    return {.own = own, .cross = cross, .pairs = pairs, .interleaved = interleaved};
  }

  HWY_NOINLINE void rotate(const Factors factors, const Heads& heads, Index token,
                           Index next) const {
    const Rows input = heads.input.token(token);
    const Rows ahead = heads.input.token(next);
    const MutableRows output = heads.output.token(token);
    const Index count = heads.input.rows();
    const Index rotary_dim = 2 * factors.pairs;
    if (input.column_bytes == nullptr && output.column_bytes == nullptr) {
      with_element_type(input.dtype, [&]<class T>(T) HWY_ATTR {
        for (Index head = 0; head < count; ++head) {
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
  Index stride_;
  Scratch<float> floats_;  // cos, sin, own, cross, and one strided head.
};

void run(const Context& context, const Problem& problem) {
  run_workers<Worker>(context, useful_threads(context, 2 * problem.elements()),
                      ceil_div(problem.tokens, kTokensPerTask), context, problem);
}

}  // namespace
}  // namespace gatherops::rotary::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::rotary {

void cpu(CpuBackend backend, const Context& context, const Problem& problem) {
  GATHEROPS_DISPATCH(backend, run)(context, problem);
}

}  // namespace gatherops::rotary
#endif
