#pragma once

// Dropout stores no mask. Whether a weight is kept is a hash of (seed, sequence, head, query, key),
// in integers, and so the same on every device. A row is hashed once in 64 bits, and each of its
// keys in 32.

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"

namespace gatherops::attend {

/// The random bits of one query of one head.
struct RowSeed {
  std::uint32_t low;
  std::uint32_t high;
};

/// Odd, and with well-mixed bits. The vector kernels repeat `keeps` with these.
constexpr std::uint32_t kKeyStep = 0x9E3779B9;
constexpr std::uint32_t kFirstMixer = 0x7FEB352D;
constexpr std::uint32_t kSecondMixer = 0x846CA68B;

/// One step of SplitMix64 (Steele, Lea and Flood, 2014).
constexpr std::uint64_t split_mix(std::uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

constexpr RowSeed row_seed(Index seed, Index sequence, Index head, Index query) {
  const std::uint64_t bits =
      split_mix(split_mix(split_mix(split_mix(seed) ^ sequence) ^ head) ^ query);
  return {static_cast<std::uint32_t>(bits), static_cast<std::uint32_t>(bits >> 32)};
}

struct Dropout {
  static Dropout of(double p) {
    return {.threshold = static_cast<std::uint32_t>(std::min(p * 0x1p32, 0x1p32 - 1)),
            .keep_scale = p < 1 ? 1 / (1 - p) : 0};
  }

  [[nodiscard]] constexpr bool active() const { return threshold != 0; }

  [[nodiscard]] constexpr bool keeps(RowSeed row, Index key) const {
    std::uint32_t bits = row.low + static_cast<std::uint32_t>(key) * kKeyStep;
    bits = (bits ^ (bits >> 16)) * kFirstMixer;
    bits = (bits ^ (bits >> 15) ^ row.high) * kSecondMixer;
    return bits >= threshold;
  }

  std::uint32_t threshold = 0;
  double keep_scale = 1;  ///< What multiplies a weight that is kept.
};

}  // namespace gatherops::attend
