#pragma once

// The dense gathers: the output, and the gradients of the locations and weights. A block takes one
// cache line's worth of heads, and a run of queries that look at neighbouring pixels, so that most
// gathers hit L1. Any order of the queries, and any size of block, gives the same bits.

#include <algorithm>
#include <numbers>

#include "cuda/queue.h"
#include "ops/deform_attn/cuda/teams.h"

namespace gatherops::deform::dense {

/// A block's shared memory begins with these. Each warp's slots follow, and then the block's rows.
struct PointTables {
  std::array<Level, kMaxPoints> levels;  ///< `first_point` is the index of the reference point.
  std::array<Vector<float, 2>, kMaxPoints> scales;  ///< From a box's size to pixels for an offset.
};

/// For a warp's Pixels, padded against bank conflicts. The forward pass has as many for Factors.
constexpr int kSlots = kWarp + kWarp / 8;

struct RowArguments {
  /// For a kernel with teams R.
  template <class R>
  RowArguments(R /*teams*/, const Problem& problem, const Config& config, bool backward)
      : p(problem),
        heads(p.heads),
        head_sets(static_cast<int>(ceil_div(p.heads, R::kHeads))),
        spans(static_cast<int>(ceil_div(p.queries, config["span"]))),
        span(static_cast<int>(config["span"])),
        threads(static_cast<int>(config["threads"])),
        queries_at_once(threads / (8 * R::kParts)),
        slots(threads / kWarp * kSlots * (backward ? 1 : 2)),
        in_bands(static_cast<QueryOrder>(config["order"]) == QueryOrder::kBands) {}

  [[nodiscard]] Grid grid() const {
    const Index rows = span + 2 * queries_at_once;
    return {Index{p.batch} * spans.value() * head_sets.value(), threads,
            static_cast<Index>(sizeof(PointTables) + slots * sizeof(Pixels) + rows * sizeof(int))};
  }

  Problem p;
  Divisor heads;
  Divisor head_sets;
  Divisor spans;
  int span;  ///< Queries for each block.
  int threads;
  int queries_at_once;
  int slots;
  bool in_bands;               ///< The queries are taken for pixels, and walked in bands of rows.
  const int* order = nullptr;  ///< Or each sample's queries, in the order to walk them.
  Located* located = nullptr;  ///< [B, Q, M, K], if a fused backward pass is to fill it in.
};

/// Writes the gradients of the locations and weights that `p` wants. With `keep_points`, a fused
/// call also returns where its points lie.
const Located* gather_point_gradients(Queue& queue, const Problem& p, const Config& config,
                                      bool keep_points);

GATHEROPS_DEVICE int query_at(const RowArguments& args, int sample, int position) {
  constexpr int kBand = 16;
  if (args.order != nullptr) return args.order[sample * args.p.queries + position];
  if (!args.in_bands) return position;
  int index = 0;
  while (position >= args.p.levels[index + 1].first_pixel) ++index;
  const Level level = args.p.levels[index];
  const unsigned pixel = position - level.first_pixel;
  const unsigned top = pixel / (kBand * level.width) * kBand;
  const unsigned rest = pixel - top * level.width;
  const unsigned rows = std::min<int>(+kBand, level.height - top);
  return level.first_pixel + (top + rest % rows) * level.width + rest / rows;
}

/// Fills the block's tables, and ends with a barrier. `rows` ends with negative ones.
template <class R>
GATHEROPS_DEVICE void prepare_block(const RowArguments& args, int sample, int first_head, int first,
                                    PointTables& tables, int* rows) {
  const Problem& p = args.p;
  const int count = std::min(args.span, p.queries - first);
  GATHEROPS_NO_UNROLL
  for (int i = thread_index(); i < count + 2 * args.queries_at_once; i += args.threads) {
    rows[i] = i < count
                  ? (sample * p.queries + query_at(args, sample, first + i)) * p.heads + first_head
                  : -R::kHeads;
  }
  if (const int point = thread_index(); point < kMaxPoints) {
    int index = 0;
    while (index + 1 < p.level_count && point >= p.levels[index + 1].first_point) ++index;
    const Level level = p.levels[index];
    tables.levels[point] = {level.height, level.width, level.first_pixel,
                            p.reference_levels > 1 ? index : 0};
    if constexpr (R::kFused) {
      const float share = p.box_scale / p.points_of(index);
      tables.scales[point] = {share * level.width, share * level.height};
    }
  }
  sync_block();
}

/// One point as it lies in memory.
template <class R>
struct PointInputs {
  int row;  ///< Negative if there is none.
  Vector<typename R::Input, 2> xy{};
  R::Input weight{};
  Vector<float, 2> centre{};
  Vector<float, 2> box{};
};

template <class R>
GATHEROPS_DEVICE PointInputs<R> read_inputs(const RowArguments& args, const PointTables& tables,
                                            int row, int point) {
  const Problem& p = args.p;
  PointInputs<R> in{row};
  if (row < 0 || point >= p.points) return in;
  const unsigned at = row * p.points + point;
  in.xy = load_once(static_cast<const decltype(in.xy)*>(p.locations) + at);
  in.weight = load_once(static_cast<const decltype(in.weight)*>(p.weights) + at);
  if constexpr (R::kFused) {
    args.heads.take_remainder(row);
    const unsigned reference = row * p.reference_levels + tables.levels[point].first_point;
    const unsigned first = reference * p.reference_size;
    const auto* const from = reinterpret_cast<const Vector<float, 2>*>(p.references + first);
    in.centre = load_once(from);
    if (p.reference_size == 4) in.box = load_once(from + 1);
  }
  return in;
}

template <class R>
GATHEROPS_DEVICE float softmax_of_team(float logit) {
  const float row_max = across_team<R>(logit, [](float a, float b) { return std::fmax(a, b); });
  const float power = fast_exp2((logit - row_max) * std::numbers::log2e_v<float>);
  return power / sum_of_team<R>(power);
}

/// A lane's point, ready to be sampled.
struct Placed {
  Spot spot;
  float weight;
  float x_scale;  ///< Pixels for a location or offset of 1, like the next.
  float y_scale;
};

template <class R>
GATHEROPS_DEVICE Placed place_point(const Problem& p, const PointTables& tables,
                                    const PointInputs<R>& in, int point) {
  const Level level = tables.levels[point];
  const float x = in.row >= 0 && point < p.points ? widen(in.xy.at[0]) : kNaN<float>;
  const float y = widen(in.xy.at[1]);
  if constexpr (R::kFused) {
    const bool boxed = p.reference_size == 4;
    const float x_scale = boxed ? tables.scales[point].at[0] * in.box.at[0] : 1;
    const float y_scale = boxed ? tables.scales[point].at[1] * in.box.at[1] : 1;
    return {spot_of(cell_along(in.centre.at[0], level.width, x * x_scale),
                    cell_along(in.centre.at[1], level.height, y * y_scale), level),
            softmax_of_team<R>(point < p.points ? widen(in.weight) : -kInfinity<float>), x_scale,
            y_scale};
  } else {
    return {locate(x, y, level), in.weight, static_cast<float>(level.width),
            static_cast<float>(level.height)};
  }
}

GATHEROPS_DEVICE Pixels corner_pixels(const Spot& spot, const Level& level, int heads) {
  Pixels pixels;
  GATHEROPS_UNROLL
  for (int c = 0; c < kCorners; ++c) {
    const unsigned x = spot.column + c % 2 - 1;
    const unsigned y = spot.row + c / 2 - 1;
    const bool inside = is_below(x, level.width) && is_below(y, level.height);
    pixels.at[c] = inside ? static_cast<int>(level.first_pixel + y * level.width + x) * heads : -1;
  }
  return pixels;
}

template <class R, bool kBackward>
GATHEROPS_DEVICE void walk_rows(const RowArguments& args, int block) {
  using T = R::T;
  using Input = R::Input;
  const Problem& p = args.p;
  auto& tables = *reinterpret_cast<PointTables*>(shared_memory());
  auto* const all_slots = reinterpret_cast<Pixels*>(&tables + 1);
  int* rows = reinterpret_cast<int*>(all_slots + args.slots);
  const int first_head = args.head_sets.take_remainder(block) * R::kHeads;
  const int first_query = args.spans.take_remainder(block) * args.span;
  const int sample = block;
  prepare_block<R>(args, sample, first_head, first_query, tables, rows);

  const int own_head = R::team() % R::kHeads;
  const int head = first_head + own_head;
  const T* const value = pinned(row_at<R::kChannels>(static_cast<const T*>(p.value) + R::channel(),
                                                     sample * p.pixels * p.heads + head));
  const unsigned slot_index =
      R::thread() + R::thread() / 8 + (kBackward ? 0 : R::thread() / kWarp * kSlots);
  Pixels* const slot = all_slots + slot_index;
  const Pixels* const group = slot - R::lane();
  const int own = R::part() * R::kLanes + R::lane();
  rows += R::team() / R::kHeads;
  const auto read = [&](int point) {
    return read_inputs<R>(args, tables, head < p.heads ? *rows + own_head : -1, point);
  };

  PointInputs<R> next = read(own);  // They come from DRAM, so they are asked for one pass ahead.
  GATHEROPS_NO_UNROLL
  while (ballot(next.row >= 0) != 0) {
    const int row = next.row;
    Values<T> sums{};
    Words incoming{};
    if (kBackward && row >= 0) {
      incoming = load_constant16(
          row_at<R::kChannels>(static_cast<const T*>(p.grad_output) + R::channel(), row));
    }

    bool last = false;
    GATHEROPS_NO_UNROLL
    for (int first = 0; !last; first += R::kTeam) {
      const PointInputs<R> in = next;
      const int point = first + own;
      const bool present = row >= 0 && point < p.points;
      const unsigned at = present ? row * p.points + point : 0;
      last = R::kFused || first + R::kTeam >= p.points;
      if (last) rows += args.queries_at_once;
      next = read(last ? own : point + R::kTeam);

      const auto [spot, weight, x_scale, y_scale] = place_point<R>(p, tables, in, point);
      const float right = spot.inside ? spot.right : 0;
      const float below = spot.inside ? spot.below : 0;
      Pixels pixels = corner_pixels(spot, tables.levels[point], p.heads);
      sync_warp();
      *slot = pixels;
      if constexpr (!kBackward) {
        *reinterpret_cast<Factors*>(slot + kSlots) = {
            corner_factors(right, below, spot.inside ? weight : 0)};
        sync_warp();
        add_points<R>(value, group, reinterpret_cast<const Factors*>(group + kSlots), sums);
      } else {
        if (R::kFused && present && args.located != nullptr) {
          args.located[at] = {right, below, weight,
                              spot.inside ? spot.row << 16 | spot.column : -1};
        }
        const float x_slope = spot.inside ? weight * x_scale : 0;
        const float y_slope = spot.inside ? weight * y_scale : 0;
        sync_warp();
        std::array<float, kCorners> dots = corner_dots<R>(value, group, incoming);
        sync_warp();
        pixels = *slot;  // Read again, to free four registers meanwhile.
        GATHEROPS_UNROLL
        for (int c = 0; c < kCorners; ++c)
          dots[c] = pixels.at[c] >= 0 ? dots[c] : 0;  // Not 0 * NaN.
        const float upper = (1 - right) * dots[0] + right * dots[1];
        const float lower = (1 - right) * dots[2] + right * dots[3];
        const std::array<float, 2> by_xy{
            x_slope * ((1 - below) * (dots[1] - dots[0]) + below * (dots[3] - dots[2])),
            y_slope * (lower - upper)};
        float by_weight = (1 - below) * upper + below * lower;
        if constexpr (R::kFused)
          by_weight = weight * (by_weight - sum_of_team<R>(weight * by_weight));
        if (present && p.grad_locations != nullptr) {
          store_narrowed<Input, 2>(row_at<2>(static_cast<Input*>(p.grad_locations), at),
                                   by_xy.data());
        }
        if (present && p.grad_weights != nullptr) {
          static_cast<Input*>(p.grad_weights)[at] = narrow<Input>(by_weight);
        }
      }
    }
    if constexpr (!kBackward) store_row<R>(static_cast<T*>(p.output), row, sums);
  }
}

}  // namespace gatherops::deform::dense
