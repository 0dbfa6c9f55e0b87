#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "core/arithmetic.h"
#include "gatherops/context.h"

namespace gatherops {

int available_threads(const Context& context);

/// How many threads to give `work`, counted in multiply-adds. Small calls stay on one.
int useful_threads(int available, double work);

inline int useful_threads(const Context& context, double work) {
  return useful_threads(available_threads(context), work);
}

/// How many items to give a task, where results do not depend on it. Ask on the calling thread.
Index task_size(Index usual);

/// While it lives, this thread's calls spread even the least work over all threads, in tiny tasks.
/// Small test cases then cross the boundaries that otherwise only large calls do.
class FineSplitting {
 public:
  FineSplitting();
  ~FineSplitting();
  FineSplitting(const FineSplitting&) = delete;
  FineSplitting& operator=(const FineSplitting&) = delete;
};

namespace detail {
using TaskFunction = void (*)(const void* state, int worker, Index task);
void run_tasks(const Context& context, int workers, Index tasks, TaskFunction function,
               const void* state);
}  // namespace detail

/// Calls `body(worker, task)` for each task, with `worker` below `workers`. No two threads share a
/// worker number at once, so it can index scratch. `body` must not throw: allocate beforehand.
///
/// Each worker starts on its own run of neighbouring tasks and then helps the others. Neighbours
/// thus tend to share one core's cache instead of fighting over lines from two.
template <class Body>
void parallel_for(const Context& context, int workers, Index tasks, const Body& body) {
  detail::run_tasks(
      context, workers, tasks,
      [](const void* state, int worker, Index task) {
        (*static_cast<const Body*>(state))(worker, task);
      },
      &body);
}

/// As parallel_for, with `body(worker, range)` for each run of `size` numbers below `total`.
template <class Body>
void parallel_ranges(const Context& context, int workers, Index total, Index size,
                     const Body& body) {
  parallel_for(context, workers, ceil_div(total, size),
               [&](int worker, Index task) { body(worker, nth_range(task, size, total)); });
}

/// Orders tasks of uneven `cost` for parallel_for, so that each worker begins with its heaviest.
template <class Task>
std::vector<Task> deal_heaviest_first(std::vector<Task> tasks, int workers) {
  std::ranges::sort(tasks, std::ranges::greater(), &Task::cost);
  std::vector<Task> dealt;
  dealt.reserve(tasks.size());
  for (int worker = 0; worker < workers; ++worker) {
    for (std::size_t i = worker; i < tasks.size(); i += workers) dealt.push_back(tasks[i]);
  }
  return dealt;
}

/// Builds one `Worker(arguments...)` a thread, here, where running out of memory can throw, and
/// then calls `worker.run(task)` for each task.
template <class Worker, class... Arguments>
void run_workers(const Context& context, int threads, Index tasks, const Arguments&... arguments) {
  const int count = tasks < threads ? static_cast<int>(tasks) : threads;
  if (count == 1) {
    Worker worker(arguments...);
    for (Index task = 0; task < tasks; ++task) worker.run(task);
    return;
  }
  struct alignas(64) Padded : Worker {
    using Worker::Worker;
  };
  std::vector<Padded> workers;
  workers.reserve(count);
  for (int i = 0; i < count; ++i) workers.emplace_back(arguments...);
  parallel_for(context, count, tasks, [&](int worker, Index task) { workers[worker].run(task); });
}

}  // namespace gatherops
