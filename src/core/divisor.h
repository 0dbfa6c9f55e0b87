#pragma once

#include <bit>
#include <cstdint>

namespace gatherops {

/// Divides numbers from 0 to 2^31 - 1 in two instructions.
class Divisor {
 public:
  Divisor(int by = 1)
      : value_(by),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(by - 1)))),
        magic_(((std::uint64_t{1} << shift_) + by - 1) / by) {}

  [[nodiscard]] constexpr int value() const { return value_; }

  /// Leaves the quotient in `number`.
  constexpr int take_remainder(int& number) const {
    const int whole = number;
    number = static_cast<int>(std::uint64_t{static_cast<unsigned>(whole)} * magic_ >> shift_);
    return whole - number * value_;
  }

 private:
  int value_;
  int shift_;
  unsigned magic_;
};

}  // namespace gatherops
