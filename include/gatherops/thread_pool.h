#pragma once

#include <atomic>

#include "gatherops/context.h"

#pragma GCC visibility push(default)
namespace gatherops {

/// A small pool for programs that have none. Threads start at first use, and again after `fork`.
/// After a loop they spin for 0.2 ms, and then sleep. A call that finds the pool busy runs on its
/// own thread.
class ThreadPool final : public Executor {
 public:
  /// One thread for each core that the process may run on, within its container's CPU quota.
  ThreadPool();
  /// `num_threads` counts the caller's thread. Throws Error unless it is at least 1.
  explicit ThreadPool(int num_threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() override;

  [[nodiscard]] int num_threads() const override { return num_threads_; }
  void run(int count, Job job, void* state) override;

 private:
  class __attribute__((visibility("hidden"))) Crew;

  Crew& crew_of_this_process();

  int num_threads_;
  std::atomic<Crew*> crew_{nullptr};
};

}  // namespace gatherops
#pragma GCC visibility pop
