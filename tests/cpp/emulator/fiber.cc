#include "fiber.h"

// Null unless the program has ASan. This file is never instrumented.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* bottom,
                                                             std::size_t size);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** old_bottom,
                                                              std::size_t* old_size);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

// Saves the x86-64 callee-saved registers on one stack, and restores them from another.
extern "C" void gatherops_switch_stack(void** old_top, void* new_top);
asm(R"(
  .pushsection .text
gatherops_switch_stack:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");

namespace gatherops::emulator {
namespace {

constexpr std::size_t kStackBytes = std::size_t{96} << 10;
constexpr int kSavedRegisters = 6;

Fiber* leaving = nullptr;
Fiber* entering = nullptr;

}  // namespace

Fiber::Fiber(void (*entry)())
    : stack_(kStackBytes), entry_(entry), bottom_(stack_.data()), size_(kStackBytes) {
  // Stacks end at different offsets, or all would share a few cache sets.
  static std::size_t made = 0;
  void** const end = reinterpret_cast<void**>(stack_.data() + kStackBytes - made++ % 32 * 320);
  // A function starts with its stack 8 bytes past a multiple of 16.
  end[-2] = reinterpret_cast<void*>(&Fiber::start);
  top_ = static_cast<void*>(end - 2 - kSavedRegisters);
}

void Fiber::start() {
  Fiber& self = *entering;
  self.arrive();
  self.entry_();
}

void Fiber::arrive() {
  if (__sanitizer_finish_switch_fiber == nullptr) return;
  __sanitizer_finish_switch_fiber(fake_stack_, &leaving->bottom_, &leaving->size_);
}

void Fiber::switch_to(Fiber& next) {
  leaving = this;
  entering = &next;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
  }
  gatherops_switch_stack(&top_, next.top_);
  arrive();
}

}  // namespace gatherops::emulator
