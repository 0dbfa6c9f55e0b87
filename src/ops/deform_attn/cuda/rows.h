#pragma once

// The dense gathers: the output, and the gradients of the locations and weights. A block takes one
// cache line's worth of heads, and a run of queries that look at neighbouring pixels, so that most
// gathers hit L1. Any order of the queries, and any size of block, gives the same bits.

#include <algorithm>
#include <numbers>

#include "cuda/queue.h"
#include "cuda/views.h"
#include "ops/deform_attn/cuda/level_table.h"
#include "ops/deform_attn/cuda/teams.h"

namespace gatherops::deform::dense {

/// A block's shared memory begins with these. Each warp's slots follow, and then the block's rows.
struct PointTables {
  std::array<Level, kMaxLevels> by_level;  ///< The height is negative for a bad level.
  std::array<Level, kMaxPoints> levels;    ///< `first_point` is the index of the reference point.
  std::array<Vector<SplitFloat, 2>, kMaxPoints>
      scales;  ///< From a box's size to pixels for an offset.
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
  float* by_reference = nullptr;  ///< Likewise [B, Q, M, K, reference_size]: each point's share.
  View<2> shapes;  ///< These two are on the device, and are set unless `p.has_host_levels`.
  View<1> starts;
  Alarm alarm;
};

/// Writes the gradients that are wanted, but for the value's. With `keep_points`, a fused call also
/// returns where its points lie.
const Located* gather_point_gradients(Queue& queue, const BackwardCall& call, const Config& config,
                                      bool keep_points);

/// Ends with a barrier, and returns whether every level is sound.
GATHEROPS_DEVICE bool load_levels(const RowArguments& args, PointTables& tables) {
  const Problem& p = args.p;
  const int index = thread_index();
  Level level = p.levels[std::min(index, p.level_count - 1)];
  if (!p.has_host_levels && index < p.level_count) {
    const auto [height, width, first_pixel] = read_level(
        index, p.level_count, p.pixels, args.starts.present(),
        [&](int of, int axis) { return args.shapes.index(of, axis); },
        [&](int of) { return args.starts.index(of); });
    level = {height, width, first_pixel, level.first_point};
  }
  if (index < p.level_count) tables.by_level[index] = level;
  return !any_of_block(level.height < 0);
}

/// Whether the levels follow each other, and cover the value.
GATHEROPS_DEVICE bool are_consecutive(const Problem& p, const PointTables& tables) {
  int end = 0;
  GATHEROPS_NO_UNROLL
  for (int index = 0; index < p.level_count; ++index) {
    const Level level = tables.by_level[index];
    if (level.first_pixel != end) return false;
    end += level.height * level.width;
  }
  return end == p.pixels;
}

GATHEROPS_DEVICE int query_in_bands(const Problem& p, const PointTables& tables, int position) {
  constexpr int kBand = 16;
  int index = 0;
  while (index + 1 < p.level_count && position >= tables.by_level[index + 1].first_pixel) ++index;
  const Level level = tables.by_level[index];
  const unsigned pixel = position - level.first_pixel;
  const unsigned top = pixel / (kBand * level.width) * kBand;
  const unsigned rest = pixel - top * level.width;
  const unsigned rows = std::min<int>(+kBand, level.height - top);
  return level.first_pixel + (top + rest % rows) * level.width + rest / rows;
}

/// Fills the block's other tables, and ends with a barrier. `rows` ends with negative ones.
template <class R>
GATHEROPS_DEVICE void prepare_block(const RowArguments& args, int sample, int first_head, int first,
                                    PointTables& tables, int* rows) {
  const Problem& p = args.p;
  const int count = std::min(args.span, p.queries - first);
  const bool in_bands = args.in_bands && (p.has_host_levels || are_consecutive(p, tables));
  const auto query_at = [&](int position) {
    if (args.order != nullptr) return args.order[sample * p.queries + position];
    return in_bands ? query_in_bands(p, tables, position) : position;
  };
  GATHEROPS_NO_UNROLL
  for (int i = thread_index(); i < count + 2 * args.queries_at_once; i += args.threads) {
    rows[i] =
        i < count ? (sample * p.queries + query_at(first + i)) * p.heads + first_head : -R::kHeads;
  }
  if (const int point = thread_index(); point < kMaxPoints) {
    int index = 0;
    while (index + 1 < p.level_count && point >= p.levels[index + 1].first_point) ++index;
    const Level level = tables.by_level[index];
    const bool is_empty = level.height == 0 || level.width == 0;  // Then it has no cells either.
    tables.levels[point] = {is_empty ? -1 : level.height, is_empty ? -1 : level.width,
                            level.first_pixel, p.reference_levels > 1 ? index : 0};
    if constexpr (R::kFused) {
      const double share = p.box_scale / p.points_of(index);
      tables.scales[point] = {SplitFloat::of(share * level.width),
                              SplitFloat::of(share * level.height)};
    }
  }
  sync_block();
}

/// The block's results where a level is bad, for its queries from `first` on.
template <class R, bool kBackward>
GATHEROPS_DEVICE void fill_with_nan(const RowArguments& args, int sample, int first_head,
                                    int first) {
  const Problem& p = args.p;
  if (thread_index() == 0) args.alarm.raise(Rule::kLevels);
  const int count = std::min(args.span, p.queries - first);
  GATHEROPS_NO_UNROLL
  for (int i = thread_index(); i < count * R::kHeads; i += args.threads) {
    const int head = first_head + i % R::kHeads;
    const Index row = (Index{sample} * p.queries + first + i / R::kHeads) * p.heads + head;
    const auto fill = [&](void* data, DType dtype, int length) {
      GATHEROPS_NO_UNROLL
      for (int j = 0; j < length && data != nullptr && head < p.heads; ++j)
        store_number(data, dtype, row * length + j, kNaN<float>);
    };
    if constexpr (kBackward) {
      fill(p.grad_locations, p.location_dtype, 2 * p.points);
      fill(p.grad_weights, p.weight_dtype, p.points);
      fill(args.by_reference, DType::kFloat32, p.reference_size * p.points);
    } else {
      fill(p.output, p.dtype, p.channels);
    }
  }
}

/// One point as it lies in memory.
template <class R>
struct PointInputs {
  int row;  ///< Negative if there is none.
  Loaded<typename R::T, 2> xy{};
  Loaded<typename R::T, 1> weight{};
  Loaded<typename R::T, 2> centre{};
  Loaded<typename R::T, 2> box{};
};

template <class R>
GATHEROPS_DEVICE PointInputs<R> read_inputs(const RowArguments& args, const PointTables& tables,
                                            int row, int point) {
  const Problem& p = args.p;
  PointInputs<R> in{row};
  if (row < 0 || point >= p.points) return in;
  const unsigned at = row * p.points + point;
  in.xy.load(p.locations, p.location_dtype, at);
  in.weight.load(p.weights, p.weight_dtype, at);
  if constexpr (R::kFused) {
    args.heads.take_remainder(row);
    const unsigned reference = row * p.reference_levels + tables.levels[point].first_point;
    const unsigned first = reference * (p.reference_size / 2);
    in.centre.load(p.references, p.reference_dtype, first);
    if (p.reference_size == 4) in.box.load(p.references, p.reference_dtype, first + 1);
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
  const float x = in.row >= 0 && point < p.points ? in.xy.get(p.location_dtype, 0) : kNaN<float>;
  const float y = in.xy.get(p.location_dtype, 1);
  const float weight = in.weight.get(p.weight_dtype);
  if constexpr (R::kFused) {
    const bool boxed = p.reference_size == 4;
    const auto scale = [&](int axis) {
      return boxed ? tables.scales[point].at[axis].times(in.box.get(p.reference_dtype, axis))
                   : SplitFloat{1, 0};
    };
    const SplitFloat x_scale = scale(0);
    const SplitFloat y_scale = scale(1);
    return {
        spot_of(cell_along(in.centre.get(p.reference_dtype, 0), level.width, x, x_scale),
                cell_along(in.centre.get(p.reference_dtype, 1), level.height, y, y_scale), level),
        softmax_of_team<R>(point < p.points ? weight : -kInfinity<float>), x_scale.high,
        y_scale.high};
  } else {
    return {locate(x, y, level), weight, static_cast<float>(level.width),
            static_cast<float>(level.height)};
  }
}

GATHEROPS_DEVICE Pixels corner_pixels(const Spot& spot, const Level& level, int heads,
                                      FromNearest<float> across, FromNearest<float> down) {
  Pixels pixels;
  GATHEROPS_UNROLL
  for (int c = 0; c < kCorners; ++c) {
    const unsigned x = spot.column + across.side(c % 2) - 1;
    const unsigned y = spot.row + down.side(c / 2) - 1;
    const bool inside = is_below(x, level.width) && is_below(y, level.height);
    pixels.at[c] = inside ? static_cast<int>(level.first_pixel + y * level.width + x) * heads : -1;
  }
  return pixels;
}

/// A point's share of its reference point's gradient, from that of its position in pixels.
template <class T>
GATHEROPS_DEVICE void note_reference_share(const RowArguments& args, const PointTables& tables,
                                           int point, unsigned at, bool inside,
                                           const std::array<float, 2>& by_pixel) {
  const Problem& p = args.p;
  auto* const to =
      reinterpret_cast<Vector<float, 2>*>(args.by_reference) + Index{at} * (p.reference_size / 2);
  to[0] = {by_pixel[0] * tables.levels[point].width, by_pixel[1] * tables.levels[point].height};
  if (p.reference_size != 4) return;
  Loaded<T, 2> offset;  // Read again, which spares the loop two registers.
  if (inside) offset.load(p.locations, p.location_dtype, at);
  to[1] = {by_pixel[0] * tables.scales[point].at[0].high * offset.get(p.location_dtype, 0),
           by_pixel[1] * tables.scales[point].at[1].high * offset.get(p.location_dtype, 1)};
}

template <class R, bool kBackward>
GATHEROPS_DEVICE void walk_rows(const RowArguments& args, int block) {
  using T = R::T;
  const Problem& p = args.p;
  auto& tables = *reinterpret_cast<PointTables*>(shared_memory());
  auto* const all_slots = reinterpret_cast<Pixels*>(&tables + 1);
  int* rows = reinterpret_cast<int*>(all_slots + args.slots);
  const int first_head = args.head_sets.take_remainder(block) * R::kHeads;
  const int first_query = args.spans.take_remainder(block) * args.span;
  const int sample = block;
  if (!load_levels(args, tables))
    return fill_with_nan<R, kBackward>(args, sample, first_head, first_query);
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
      // The forward pass takes the corners in their own order.
      const FromNearest across(kBackward ? right : 0);
      const FromNearest down(kBackward ? below : 0);
      const Pixels pixels = corner_pixels(spot, tables.levels[point], p.heads, across, down);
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
        sync_warp();
        const Surface<float> surface =
            surface_at(coefficient_dots<R>(value, group, incoming), across, down);
        // Chosen, as a product with 0 would keep a NaN.
        const std::array<float, 2> by_pixel{spot.inside ? weight * surface.x_slope : 0,
                                            spot.inside ? weight * surface.y_slope : 0};
        const std::array<float, 2> by_xy{spot.inside ? by_pixel[0] * x_scale : 0,
                                         spot.inside ? by_pixel[1] * y_scale : 0};
        float by_weight = spot.inside ? surface.value : 0;
        if constexpr (R::kFused)
          by_weight = weight * (by_weight - sum_of_team<R>(weight * by_weight));
        if (R::kFused && present && args.by_reference != nullptr)
          note_reference_share<T>(args, tables, point, at, spot.inside, by_pixel);
        if (present && p.grad_locations != nullptr)
          Loaded<T, 2>::store(p.grad_locations, p.location_dtype, at, by_xy.data());
        if (present && p.grad_weights != nullptr)
          Loaded<T, 1>::store(p.grad_weights, p.weight_dtype, at, &by_weight);
      }
    }
    if constexpr (!kBackward) store_row<R>(static_cast<T*>(p.output), row, sums);
  }
}

}  // namespace gatherops::deform::dense
