#pragma once

// Axis-aligned envelopes, which rule out most pairs a vector at a time. The exact geometry then
// decides the few that are left.

#include <array>
#include <limits>

#include "core/scratch.h"
#include "ops/boxes/geometry.h"

namespace gatherops::boxes {

struct Envelope {
  float low_x;
  float low_y;
  float high_x;
  float high_y;
};

/// Rounded outwards. That of a box whose volume is NaN meets every other.
inline Envelope envelope_of(const Box& box, double margin = 0) {
  constexpr float kAll = std::numeric_limits<float>::infinity();
  if (std::isnan(box.volume)) return {-kAll, -kAll, kAll, kAll};
  const double length = std::max(box.half_length + margin, 0.0);
  const double width = std::max(box.half_width + margin, 0.0);
  const auto [x, y] = box.centre;
  const double slack =
      (std::abs(x) + std::abs(y) + length + width) * 0x1p-22 + std::numeric_limits<float>::min();
  const double reach_x = std::abs(box.cos) * length + std::abs(box.sin) * width + slack;
  const double reach_y = std::abs(box.sin) * length + std::abs(box.cos) * width + slack;
  return {static_cast<float>(x - reach_x), static_cast<float>(y - reach_y),
          static_cast<float>(x + reach_x), static_cast<float>(y + reach_y)};
}

/// A list of envelopes, as one array for each of their four numbers.
class Envelopes {
 public:
  /// How many one scan takes.
  static constexpr Index kPerScan = 256;
  using Hits = std::array<Row, kPerScan>;

  Envelopes(const Context& context, Index capacity);

  void set(Index index, const Envelope& envelope) const {
    numbers_[index] = envelope.low_x;
    numbers_[stride_ + index] = envelope.low_y;
    numbers_[2 * stride_ + index] = envelope.high_x;
    numbers_[3 * stride_ + index] = envelope.high_y;
  }

  /// Calls `test(index)`, in order, for those in `range` that meet `other`, until one returns true.
  template <class Test>
  // NOLINTNEXTLINE(modernize-use-nodiscard): a test that never ends the search only visits.
  bool any_meeting(const Envelope& other, Range range, const Test& test) const {
    Hits hits;
    for (const Range part : Parts(range, kPerScan)) {
      const Index count = scan_(numbers_.data(), stride_, part, other, hits);
      for (Index i = 0; i < count; ++i) {
        if (test(hits[i])) return true;
      }
    }
    return false;
  }

 private:
  Index stride_;
  Scratch<float> numbers_;
  Index (*scan_)(const float* numbers, Index stride, Range range, const Envelope& other,
                 Hits& hits);
};

}  // namespace gatherops::boxes
