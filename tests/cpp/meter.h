#pragma once

#include <algorithm>
#include <new>
#include <vector>

#include "gatherops/context.h"

namespace gatherops {

/// Notes how a call splits its work and how much scratch it holds at most.
class Meter final : public Executor, public Allocator {
 public:
  [[nodiscard]] int num_threads() const override { return threads; }
  void run(int count, Job job, void* state) override {
    job_counts.push_back(count);
    for (int index = 0; index < count; ++index) job(state, index);
  }
  void* allocate(std::size_t bytes) override {
    if (held + bytes > limit) throw std::bad_alloc();
    held += bytes;
    peak = std::max(peak, held);
    return ::operator new(bytes, std::align_val_t{kAlignment});
  }
  void deallocate(void* data, std::size_t bytes) noexcept override {
    held -= bytes;
    ::operator delete(data, std::align_val_t{kAlignment});
  }

  int threads = 1;
  std::vector<int> job_counts;
  std::size_t held = 0;
  std::size_t peak = 0;
  std::size_t limit = std::size_t{1} << 30;
};

}  // namespace gatherops
