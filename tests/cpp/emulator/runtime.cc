// The CUDA runtime of an emulated card.

#include "cuda/runtime.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <limits>
#include <map>
#include <memory>
#include <new>
#include <stdexcept>
#include <utility>

#include "core/text.h"
#include "emulator.h"

// Null unless the program has ASan. This file is never instrumented.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] void __asan_poison_memory_region(const volatile void* data,
                                                          std::size_t bytes);

namespace gatherops {
namespace {

constexpr std::size_t kGuardBytes = 1024;  // Also the alignment, which wgmma's tiles need.
constexpr std::byte kGuard{0xFF};

std::map<void*, std::unique_ptr<emulator::Buffer>> allocations;

}  // namespace

emulator::Buffer::Buffer(std::size_t bytes)
    : data_(static_cast<std::byte*>(
                ::operator new(bytes + 2 * kGuardBytes, std::align_val_t{kGuardBytes})) +
            kGuardBytes),
      bytes_(bytes) {
  std::fill_n(data_ - kGuardBytes, bytes + 2 * kGuardBytes, kGuard);
  if (__asan_poison_memory_region == nullptr) return;
  __asan_poison_memory_region(data_ - kGuardBytes, kGuardBytes);
  __asan_poison_memory_region(data_ + bytes, kGuardBytes);
}

emulator::Buffer::~Buffer() {
  ::operator delete(data_ - kGuardBytes, std::align_val_t{kGuardBytes});
}

bool emulator::Buffer::guards_intact() const {
  const auto is_guard = [](std::byte byte) { return byte == kGuard; };
  return std::all_of(data_ - kGuardBytes, data_, is_guard) &&
         std::all_of(data_ + bytes_, data_ + bytes_ + kGuardBytes, is_guard);
}

std::string cuda::architectures() { return "emulated"; }  // NOLINT(modernize-use-string-view)
cuda::Capabilities cuda::capabilities(int /*device*/) { return emulator::card; }

bool cuda::is_capturing(int /*device*/, void* /*stream*/) { return false; }
std::optional<void*> cuda::DeviceScope::enter(int /*device*/) { return std::nullopt; }
void cuda::DeviceScope::leave(void* /*context*/) noexcept {}

std::optional<std::string> cuda::refusal(int device) {
  return device == 0 ? std::nullopt : std::optional("the emulator has one card");
}

void* cuda::allocate(std::size_t bytes, void* /*stream*/) {
  if (bytes == 0) return nullptr;
  auto buffer = std::make_unique<emulator::Buffer>(bytes);
  void* const data = buffer->data();
  allocations.emplace(data, std::move(buffer));
  return data;
}

void cuda::release(void* data, int /*device*/, std::optional<void*> /*stream*/) noexcept {
  allocations.erase(data);
}

void cuda::fill(void* data, int byte, std::size_t bytes, void* /*stream*/) {
  if (bytes > 0) std::memset(data, byte, bytes);
}

void cuda::copy_and_wait(void* to, const void* from, std::size_t bytes, void* /*stream*/) {
  ++emulator::host_waits;
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void cuda::launch(const Launch& launch) {
  if (launch.blocks < 1 || launch.blocks > std::numeric_limits<int>::max() || launch.threads < 1 ||
      launch.threads > 1024 || launch.threads % emulator::kLanes != 0 ||
      std::cmp_greater(launch.shared_bytes, emulator::card.shared_bytes)) {
    throw std::runtime_error(concat("emulator: an illegal launch of ", launch.blocks, " blocks of ",
                                    launch.threads, " threads and ", launch.shared_bytes,
                                    " shared bytes"));
  }
  ++emulator::launches;
  // For `make gpu-report`, which finds the kernel's name by its distance from this function.
  static const bool tracing = std::getenv("GATHEROPS_TRACE") != nullptr;
  if (tracing) {
    const auto offset = reinterpret_cast<std::intptr_t>(launch.kernel) -
                        reinterpret_cast<std::intptr_t>(&cuda::launch);
    std::cerr << concat("emulator: ", offset, " ", launch.threads, " ", launch.shared_bytes, "\n");
  }
  emulator::run_grid(launch.blocks, launch.threads, launch.shared_bytes,
                     [&] { launch.call(launch.kernel, launch.argument); });
  for (const auto& [data, buffer] : allocations) {
    if (!buffer->guards_intact()) throw std::runtime_error("emulator: an overrun of global memory");
  }
}

}  // namespace gatherops
