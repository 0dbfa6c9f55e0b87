#pragma once

// What the two tiled convolutions share: their arguments, the epilogue, and crowded rows.

#include "core/views.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/conv/cuda/pipeline.h"
#include "ops/sparse/conv/cuda/tiled_plan.h"
#include "ops/sparse/tiles.h"

namespace gatherops::sparse::tiled {

struct Conv {
  /// Lays the tiles out first, unless the map holds them.
  Conv(Queue& queue, const ConvCall& call)
      : pairs(call.pairs),
        tiles(pairs.tiles != nullptr ? pairs.tiles : new_tiles(queue, call), pairs.num_targets,
              pairs.taps),
        sources(call.sources),
        targets(TensorView(call.targets)),
        residual(call.residual ? Pitched(*call.residual) : Pitched()),
        weight(static_cast<const std::byte*>(call.weight.data())),
        layout(layout_of(call.weight).value_or(WeightLayout{})),
        bias(call.bias),
        taps(static_cast<int>(pairs.taps)),
        relu(call.relu) {}

  Pairs pairs;
  Tiles tiles;
  Pitched sources;
  Pitched targets;
  Pitched residual;
  const std::byte* weight;
  WeightLayout layout;
  View<1> bias;
  int taps;
  bool relu;
  int stages = 0;  ///< For conv_tiled.
  int blocks = 0;  ///< For conv_narrow.

 private:
  static const Row* new_tiles(Queue& queue, const ConvCall& call) {
    Row* const data = queue.scratch<Row>(Tiles::size(call.pairs.num_targets, call.pairs.taps));
    write_tiles(queue, {call.pairs, without_last(call.weight.shape(), 2)}, data);
    return data;
  }
};

/// A comparison, as a maximum would drop NaN.
GATHEROPS_DEVICE float activated(const Conv& c, float sum) {
  const float least = c.relu ? 0 : -kInfinity<float>;
  return sum < least ? least : sum;
}

/// Neighbouring lanes trade halves, so that each has four columns and a row fills whole sectors.
template <class T, std::size_t kM, std::size_t kN>
GATHEROPS_DEVICE void store_rows(const Conv& c, const std::array<std::array<Quad, kN>, kM>& sums,
                                 const std::array<unsigned, 2 * kM>& rows, unsigned first_column) {
  const bool odd = own_lane() % 2 != 0;
  GATHEROPS_UNROLL
  for (unsigned n = 0; n < kN; n += 2) {
    const unsigned column = first_column + 8 * (n + (odd ? 1 : 0)) + 2 * (own_lane() & 2);
    const bool inside = is_below(column, c.targets.columns);
    Quad bias{};
    GATHEROPS_UNROLL
    for (int e = 0; e < 4; ++e) {
      if (c.bias.present() && inside) bias[e] = widen(*c.bias.at<T>(column + e));
    }
    GATHEROPS_UNROLL
    for (unsigned r = 0; r < 2 * kM; ++r) {
      const Quad& left = sums[r / 2][n];
      const Quad& right = sums[r / 2][n + 1];
      const unsigned i = r % 2 * 2;
      const float x = shuffle_xor(odd ? left[i] : right[i], 1);
      const float y = shuffle_xor(odd ? left[i + 1] : right[i + 1], 1);
      Quad four{odd ? x : left[i], odd ? y : left[i + 1], odd ? right[i] : x,
                odd ? right[i + 1] : y};
      const bool wanted = inside && rows[r] < c.targets.rows;
      Vector<T, 4> more{};
      if (c.residual.data != nullptr && wanted) {
        const auto* const row =
            reinterpret_cast<const T*>(row_of(c.residual.data, rows[r], c.residual.pitch));
        more = load_once(reinterpret_cast<const Vector<T, 4>*>(row + column));
      }
      GATHEROPS_UNROLL
      for (int e = 0; e < 4; ++e) four[e] = activated(c, four[e] + bias[e] + widen(more.at[e]));
      auto* const row = reinterpret_cast<T*>(row_of(c.targets.data, rows[r], c.targets.pitch));
      if (wanted) store_narrowed<T, 4>(row + column, four.data());
    }
  }
}

/// A step has room for one source of each row. So a warp works out the crowded rows among `slots`,
/// `columns` of them, from the map's own pairs. Only repeated sites and listed pairs make such
/// rows.
template <class T>
GATHEROPS_DEVICE void add_crowded_rows(const Conv& c, Range slots, Range columns) {
  const unsigned depth_pitch = c.layout.depth_last ? 2 : c.layout.line_pitch;
  const unsigned column_pitch = c.layout.depth_last ? c.layout.line_pitch : 2;
  GATHEROPS_NO_UNROLL
  for (Index slot = slots.begin; slot < slots.end; ++slot) {
    const Index position = -2 - c.tiles.order[slot];
    const Row row = target_row_at(c.pairs, position);
    if (row == kNoRow) continue;
    const Index end = std::min<Index>(columns.end, c.targets.columns);
    GATHEROPS_NO_UNROLL
    for (Index column = columns.begin + own_lane(); column < end; column += kWarp) {
      float sum = 0;
      GATHEROPS_NO_UNROLL
      for (Index tap = 0; tap < c.taps; ++tap) {
        const std::byte* const weights =
            c.weight + tap * c.layout.tap_pitch + column * column_pitch;
        const Index last = pairs_of_tap(c.pairs, tap).end;
        GATHEROPS_NO_UNROLL
        for (Index pair = first_pair_from(c.pairs, tap, position);
             pair < last && c.pairs.targets[pair] == position; ++pair) {
          const Row source = source_row_of(c.pairs, pair);
          if (source == kNoRow) continue;
          const auto* const from =
              reinterpret_cast<const T*>(row_of(c.sources.data, source, c.sources.pitch));
          float part = 0;
          for (int k = 0; k < c.sources.columns; ++k) {
            part += widen(from[k]) *
                    widen(*reinterpret_cast<const T*>(row_of(weights, k, depth_pitch)));
          }
          sum += part;
        }
      }
      if (c.bias.present()) sum += widen(*c.bias.at<T>(column));
      if (c.residual.data != nullptr) {
        sum += widen(
            reinterpret_cast<const T*>(row_of(c.residual.data, row, c.residual.pitch))[column]);
      }
      reinterpret_cast<T*>(row_of(c.targets.data, row, c.targets.pitch))[column] =
          narrow<T>(activated(c, sum));
    }
  }
}

/// Calls `body(T{}, std::bool_constant<depth_last>{})`.
template <class Body>
void with_weight_type(DType dtype, const WeightLayout& layout, const Body& body) {
  with_half_type(dtype, [&](auto element) {
    layout.depth_last ? body(element, std::true_type{}) : body(element, std::false_type{});
  });
}

}  // namespace gatherops::sparse::tiled
