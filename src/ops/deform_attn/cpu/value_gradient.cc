// The value gradient: each point adds its query's incoming gradient, weighted, to four pixels.
// A task sums its band of one head in dense float rows, and writes them out once.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/deform_attn/cpu/value_gradient.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>

#include "core/workers.h"
#include "ops/deform_attn/cpu/backward.h"
#include "ops/deform_attn/cpu/tile-inl.h"
#include "simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::deform::HWY_NAMESPACE {
namespace {

/// Corners that a task does not own go to spare rows before its first, without a branch. Each
/// corner has its own, so that their additions do not wait for each other.
constexpr std::int32_t spare_row(int corner) { return -1 - corner; }

/// The points of a tile that have a corner in the band.
struct LivePoints {
  const std::int32_t* lanes;
  Index count;
};

/// Renumbers the tile's pixels from the band's start, and lists the live points in `lanes`.
HWY_NOINLINE LivePoints keep_band(const Tile& tile, Range band, std::int32_t* lanes) {
  const hn::RebindToUnsigned<IntTag> unsigned_ints;
  const Ints begin = hn::Set(kInts, static_cast<std::int32_t>(band.begin));
  const auto size = hn::Set(unsigned_ints, static_cast<std::uint32_t>(band.size()));
  Index count = 0;
  for (Index lane = 0; lane < tile.size(); lane += kLanes) {
    std::array<Ints, kCorners> rows = tile.load_pixels(lane);
    HWY_UNROLL(4)
    for (int corner = 0; corner < kCorners; ++corner) {
      const Ints row = hn::Sub(rows[corner], begin);
      const auto owned = hn::RebindMask(kInts, hn::Lt(hn::BitCast(unsigned_ints, row), size));
      rows[corner] = hn::IfThenElse(owned, row, hn::Set(kInts, spare_row(corner)));
      hn::Store(rows[corner], kInts, tile.pixels(corner) + lane);
    }
    const auto live =
        hn::And(any_inside(rows), hn::FirstN(kInts, std::min(tile.size() - lane, kLanes)));
    hn::StoreU(hn::Compress(hn::Iota(kInts, lane), live), kInts, lanes + count);
    count += static_cast<Index>(hn::CountTrue(kInts, live));
  }
  return {.lanes = lanes, .count = count};
}

// Live points do not come by query. What these steps leave is prefetched after the tile.
constexpr Index kPointsPerStep = 8;

template <int kVectors>
HWY_NOINLINE void add_to_rows(const Tile& tile, LivePoints live, const float* incoming, float* sums,
                              Index stride, Lookahead& lookahead) {
  const Index capacity = tile.capacity();
  const std::int32_t* const rows = tile.pixels(0);
  const float* const shares = tile.shares(0);
  const std::int32_t* const queries = tile.query_numbers();
  for (Index i = 0; i < live.count; ++i) {
    if (i % kPointsPerStep == 0) lookahead.step();
    const Index lane = live.lanes[i];
    std::array<Floats, kVectors> gradient;
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      gradient[v] = hn::Load(kFloats, incoming + queries[lane] * stride + v * kLanes);
    }
    HWY_UNROLL(4)
    for (int corner = 0; corner < kCorners; ++corner) {
      float* const row = sums + rows[corner * capacity + lane] * stride;
      const Floats share = hn::Set(kFloats, shares[corner * capacity + lane]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        float* const sum = row + v * kLanes;
        hn::Store(hn::MulAdd(share, gradient[v], hn::Load(kFloats, sum)), kFloats, sum);
      }
    }
  }
}

Index largest_band(const ScatterPlan& plan) {
  Index largest = 0;
  for (const Band& band : plan.bands) largest = std::max(largest, band.pixels.size());
  return largest;
}

class ValueGradientWorker {
 public:
  ValueGradientWorker(const Context& context, const Problem& problem, const ScatterPlan& plan,
                      const HeadRows& grad_output, const MutableHeadRows& grad_value)
      : problem_(problem),
        plan_(plan),
        grad_output_(grad_output),
        grad_value_(grad_value),
        stride_(round_up(problem.channels, kLanes)),
        tile_(context, problem),
        incoming_(context, tile_.most_queries() * stride_),
        live_lanes_(context, tile_.capacity()),
        sums_(context, (kCorners + largest_band(plan)) * stride_) {}

  void run(Index task) {
    const Index head = task / std::ssize(plan_.bands);
    const Band& band = plan_.bands[task % std::ssize(plan_.bands)];
    const Index pixels = band.pixels.size();
    std::fill(sums_.data(), first_sum() + pixels * stride_, 0.0F);
    if (!band.points.empty()) sum_band(head, band);
    narrow_rows(first_sum(), stride_, grad_value_.head(head).from_row(band.pixels.begin), pixels,
                pixels);
  }

 private:
  [[nodiscard]] float* first_sum() const { return &sums_[kCorners * stride_]; }

  void sum_band(Index head, const Band& band) {
    const Rows grad_output = grad_output_.head(head);
    tile_.select_points(band.points);
    Lookahead lookahead;
    lookahead.add(grad_output);
    tile_.sweep(head, {0, problem_.queries}, lookahead, [&](Index first_query) HWY_ATTR {
      tile_.place_weighted_corners();
      const LivePoints live = keep_band(tile_, band.pixels, live_lanes_.data());
      if (live.count == 0) return;
      tile_.read(grad_output, first_query, incoming_.data(), stride_);
      for_each_column_block(stride_, [&]<class Block>(const Block& block) HWY_ATTR {
        add_to_rows<Block::kVectors>(tile_, live, &incoming_[block.first],
                                     first_sum() + block.first, stride_, lookahead);
      });
    });
  }

  const Problem& problem_;
  const ScatterPlan& plan_;
  const HeadRows& grad_output_;
  const MutableHeadRows& grad_value_;
  Index stride_;  // D, padded to whole vectors.
  Tile tile_;
  Scratch<float> incoming_;  // [tile's queries, stride_]
  Scratch<std::int32_t> live_lanes_;
  Scratch<float> sums_;  // [spare rows + band's pixels, stride_]
};

void run(const Context& context, const Problem& problem, const HeadRows& grad_output,
         const MutableHeadRows& grad_value) {
  const ScatterPlan plan = plan_scatter(context, problem);
  run_workers<ValueGradientWorker>(context, plan.threads,
                                   problem.all_heads() * std::ssize(plan.bands), problem, plan,
                                   grad_output, grad_value);
}

}  // namespace
}  // namespace gatherops::deform::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::deform {

void value_gradient(const Context& context, const Problem& problem, const HeadRows& grad_output,
                    const MutableHeadRows& grad_value) {
  GATHEROPS_DISPATCH(context.cpu_backend, run)(context, problem, grad_output, grad_value);
}

}  // namespace gatherops::deform
#endif
