#pragma once

// How the lanes of the dense gathers share rows, and what they do with a row's corners. A row is
// one head of one query.

#include "ops/deform_attn/cuda/bilinear.h"
#include "ops/deform_attn/cuda/cells.h"

namespace gatherops::deform::dense {

/// A point's corners, times the number of heads; negative outside the map.
using Pixels = Vector<int, kCorners>;
using Factors = Vector<float, kCorners>;

/// A group of kLanes lanes holds a pixel's channels, 16 bytes each. A team of kParts groups holds a
/// row, and each of its lanes locates one point in each pass. A fused call has one pass.
template <class Element, int kRowChannels, int kRowParts, bool kFusedCall>
struct Teams {
  using T = Element;
  static constexpr int kChannels = kRowChannels;
  static constexpr int kParts = kRowParts;
  static constexpr bool kFused = kFusedCall;
  static constexpr int kLanes = kChannels / kPack<T>;
  static constexpr int kTeam = kLanes * kParts;
  /// L1 serves eight lanes at a time, so their groups take neighbouring heads, which use different
  /// banks.
  static constexpr int kHeads = 8 / kLanes;

  // The calling thread's place.
  GATHEROPS_DEVICE static unsigned thread() { return thread_index(); }
  GATHEROPS_DEVICE static unsigned lane() { return thread() % kLanes; }
  GATHEROPS_DEVICE static unsigned part() { return thread() / 8 % kParts; }
  GATHEROPS_DEVICE static unsigned team() {
    return thread() / (8 * kParts) * kHeads + thread() % 8 / kLanes;
  }
  GATHEROPS_DEVICE static int channel() { return lane() * kPack<T>; }
};

/// Calls `body(Teams<...>{})`.
template <bool kFused, class Body>
void with_teams(const Problem& p, const Body& body) {
  with_row_type(p, [&]<class T, class Channels>(T, Channels) {
    if constexpr (Channels::value == 32) {
      body(Teams<T, 32, kPack<T> / 2, kFused>{});
    } else if (parts_of(p) == 1) {
      body(Teams<T, 16, 1, kFused>{});
    } else {
      body(Teams<T, 16, 4, kFused>{});
    }
  });
}

template <class R, class Combine>
GATHEROPS_DEVICE float across_team(float value, const Combine& combine) {
  GATHEROPS_UNROLL
  for (int step = 1; step < R::kTeam; step *= 2) {
    value = combine(value, shuffle_xor(value, step < R::kLanes ? step : step * R::kHeads));
  }
  return value;
}

template <class R>
GATHEROPS_DEVICE float sum_of_team(float value) {
  return across_team<R>(value, [](float a, float b) { return a + b; });
}

/// Sums `low` over two lanes into the first, and `high` into the second, with one shuffle.
GATHEROPS_DEVICE float fold(float low, float high, int step) {
  const bool second = (thread_index() & step) != 0;
  return (second ? high : low) + shuffle_xor(second ? low : high, step);
}

/// Calls `use(j, corners)` for each of kPoints points. Corners outside the map are zeros.
template <class R, int kPoints, class Use>
GATHEROPS_DEVICE void gather(const typename R::T* value, const Pixels* points, const Use& use) {
  constexpr int kAtOnce = 2;
  GATHEROPS_UNROLL
  for (int first = 0; first < kPoints; first += kAtOnce) {
    std::array<std::array<Words, kCorners>, kAtOnce> corners{};
    GATHEROPS_UNROLL
    for (int j = 0; j < kAtOnce; ++j) {
      const Pixels pixels = points[first + j];
      GATHEROPS_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        const auto* const from = row_at<R::kChannels>(value, pixels.at[c]);
        if (pixels.at[c] >= 0) corners[j][c] = load_constant16(from);
      }
    }
    GATHEROPS_UNROLL
    for (int j = 0; j < kAtOnce; ++j) use(first + j, corners[j]);
  }
}

template <class R, class T>
GATHEROPS_DEVICE void add_points(const T* value, const Pixels* points, const Factors* factors,
                                 Values<T>& sums) {
  gather<R, R::kLanes>(value, points, [&](int j, const std::array<Words, kCorners>& corners) {
    const Factors shares = factors[j];
    GATHEROPS_UNROLL
    for (int c = 0; c < kCorners; ++c) {
      const Values<T> values = unpack<T>(corners[c]);
      GATHEROPS_UNROLL
      for (int e = 0; e < kPack<T>; ++e) sums[e] += shares.at[c] * values[e];
    }
  });
}

/// Each part ends with the totals of its share of the channels, and stores them.
template <class R, class T>
GATHEROPS_DEVICE void store_row(T* output, int row, Values<T>& sums) {
  constexpr int kKept = kPack<T> / R::kParts;
  GATHEROPS_UNROLL
  for (int parts = R::kParts / 2; parts > 0; parts /= 2) {
    GATHEROPS_UNROLL
    for (int e = 0; e < kKept * parts; ++e)
      sums[e] = fold(sums[e], sums[e + kKept * parts], 8 * parts);
  }
  const unsigned channel = R::channel() + R::part() * kKept;
  if (row >= 0) store_narrowed<T, kKept>(row_at<R::kChannels>(output + channel, row), sums.data());
}

/// The incoming gradient times the bilinear coefficients of point `lane % kPoints`, summed over
/// kPoints lanes.
template <class R, int kPoints, class T>
GATHEROPS_DEVICE std::array<float, kCorners> partial_dots(const T* value, const Pixels* points,
                                                          const Words& incoming) {
  std::array<std::array<float, kCorners>, kPoints> dots{};
  gather<R, kPoints>(value, points, [&](int j, const std::array<Words, kCorners>& corners) {
    add_coefficient_dots<T>(corners, unpack<T>(incoming), dots[j]);
    // Points are folded together as soon as they are there, which saves registers.
    GATHEROPS_UNROLL
    for (int step = 1; step < kPoints; step *= 2) {
      if ((j + 1) % (2 * step) != 0) continue;
      GATHEROPS_UNROLL
      for (int c = 0; c < kCorners; ++c) dots[j][c] = fold(dots[j - step][c], dots[j][c], step);
    }
  });
  return dots.back();
}

/// The same for this lane's own point, summed over all channels.
template <class R, class T>
GATHEROPS_DEVICE std::array<float, kCorners> coefficient_dots(const T* value, const Pixels* points,
                                                              const Words& incoming) {
  if constexpr (R::kLanes <= 4 || R::kFused) {
    return partial_dots<R, R::kLanes>(value, points, incoming);
  } else {
    std::array<float, kCorners> own{};
    // Unrolled, ptxas starts all eight points' loads early and spills, though not in a fused call.
    GATHEROPS_NO_UNROLL
    for (unsigned first = 0; first < R::kLanes; first += 4) {
      const std::array<float, kCorners> half = partial_dots<R, 4>(value, points + first, incoming);
      GATHEROPS_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        const float whole = half[c] + shuffle_xor(half[c], 4);
        if (R::lane() >= first) own[c] = whole;
      }
    }
    return own;
  }
}

}  // namespace gatherops::deform::dense
