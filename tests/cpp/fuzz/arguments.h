#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "gatherops/gatherops.h"

namespace gatherops::fuzz {

/// Thrown for a call that would be sound, but too large to run.
struct TooLarge : std::exception {};

/// Turns bytes into a call's arguments. Most bytes give what was asked for, and the rest spoil it,
/// so that calls get past the first checks. Once the bytes run out, nothing is spoilt.
class Arguments {
 public:
  explicit Arguments(std::span<const std::uint8_t> bytes) : bytes_(bytes) {}

  Index below(Index count) { return next() % count; }
  bool flag() { return below(2) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

  template <class Make>
  auto maybe(const Make& make) {
    return flag() ? std::optional(make()) : std::nullopt;
  }

  /// Mostly small, sometimes zero or huge.
  Index size();
  Index integer(Index wanted);
  double real(double wanted);
  DType floating();
  Context context();

  /// On the heap at its exact size, so that AddressSanitizer sees a stray access.
  MutableTensorView tensor(DType dtype, const Dims& shape);
  MutableTensorView indices(const Dims& shape, const std::function<Index(Index)>& value_at);

  /// Returns whether the call succeeded. Aborts if it was refused but wrote something.
  bool attempt(const std::function<void()>& call);

 private:
  std::uint8_t next();
  bool spoils() { return next() >= 248; }
  Dims spoil_shape(Dims shape);
  MutableTensorView allocate(DType dtype, const Dims& shape);
  MutableTensorView make(DType dtype, const Dims& shape,
                         const std::function<void(DType, std::byte*, Index)>& write);

  std::span<const std::uint8_t> bytes_;
  std::vector<std::vector<std::byte>> buffers_;
  std::vector<MutableTensorView> made_;
};

/// Makes one call of each kind that the bytes choose. Returns whether the last step succeeded.
bool call_operator(int which, Arguments& draw);
constexpr int kOperators = 15;

}  // namespace gatherops::fuzz
