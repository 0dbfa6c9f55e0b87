// Throws spoilt calls at the C++ front ends: under libFuzzer, or else on seeded bytes, as a test.
// Only gatherops::Error and std::bad_alloc may come back.

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <random>

#include "arguments.h"

namespace {

/// A large request fails, as it would on a small machine. A sanitizer would end the process.
void* allocate(std::size_t bytes, std::size_t alignment) {
  void* data = nullptr;
  if (bytes > std::size_t{32} << 20 || posix_memalign(&data, alignment, bytes) != 0) {
    throw std::bad_alloc();
  }
  return data;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  return allocate(bytes, alignof(std::max_align_t));
}
[[gnu::noinline]] void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, static_cast<std::size_t>(alignment));
}
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::align_val_t) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t, std::align_val_t) noexcept {
  std::free(data);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)

#ifdef GATHEROPS_LIBFUZZER

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  gatherops::fuzz::Arguments draw({data, size});
  call_operator(static_cast<int>(draw.below(gatherops::fuzz::kOperators)), draw);
  return 0;
}

#else

int main() {
  constexpr int kCalls = 1000;
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  bool both_outcomes = true;
  for (int which = 0; which < gatherops::fuzz::kOperators; ++which) {
    int accepted = 0;
    for (int call = 0; call < kCalls; ++call) {
      std::array<std::uint8_t, 256> bytes{};
      std::ranges::generate(bytes, [&] { return static_cast<std::uint8_t>(random()); });
      gatherops::fuzz::Arguments draw(bytes);
      accepted += call_operator(which, draw) ? 1 : 0;
    }
    std::printf("operator %d accepted %d of %d calls\n", which, accepted, kCalls);
    both_outcomes = both_outcomes && accepted > kCalls / 20 && accepted < kCalls - kCalls / 20;
  }
  return both_outcomes ? 0 : 1;
}

#endif
