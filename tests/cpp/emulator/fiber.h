#pragma once

#include <cstddef>
#include <vector>

namespace gatherops::emulator {

/// A stack to run on. `swapcontext` is thirty times slower, as it calls into the kernel.
class Fiber {
 public:
  /// The thread's own stack.
  Fiber() = default;
  /// Starts in `entry`, which must never return, when it is first switched to.
  explicit Fiber(void (*entry)());

  /// Leaves this fiber, which is running, until another switches back.
  void switch_to(Fiber& next);

 private:
  static void start();
  void arrive();

  std::vector<std::byte> stack_;
  void (*entry_)() = nullptr;
  void* top_ = nullptr;
  // As ASan knows them.
  const void* bottom_ = nullptr;
  std::size_t size_ = 0;
  void* fake_stack_ = nullptr;
};

}  // namespace gatherops::emulator
