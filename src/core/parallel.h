#pragma once

#include <algorithm>
#include <functional>
#include <source_location>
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

/// Likewise, but down to a sixteenth of `usual` where `total` items would give a thread few tasks.
inline Index task_size(Index usual, Index total, int threads) {
  return task_size(std::clamp(ceil_div(total, Index{3} * threads), ceil_div(usual, 16), usual));
}

/// While it lives, this thread's calls spread even the least work over all threads, in tiny tasks.
/// Small test cases then cross the boundaries that otherwise only large calls do.
class FineSplitting {
 public:
  FineSplitting();
  ~FineSplitting();
  FineSplitting(const FineSplitting&) = delete;
  FineSplitting& operator=(const FineSplitting&) = delete;
};

/// How many threads share a loop. It also notes the loop's line, which names it in a simulation.
struct Team {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Team(int threads, std::source_location loop = std::source_location::current())
      : size(threads), where(loop) {}

  int size;
  std::source_location where;
};

namespace detail {
/// The tasks that a worker starts with.
Range first_tasks(int worker, int workers, Index tasks);

using TaskFunction = void (*)(const void* state, int worker, Index task);
void run_tasks(const Context& context, Team team, Index tasks, TaskFunction function,
               const void* state);
}  // namespace detail

/// Calls `body(worker, task)` for each task, with `worker` below `team.size`. No two threads share
/// a worker number at once, so it can index scratch. `body` must not throw: allocate beforehand.
///
/// Each worker starts on its own run of neighbouring tasks and then helps the others. Neighbours
/// thus tend to share one core's cache instead of fighting over lines from two.
template <class Body>
void parallel_for(const Context& context, Team team, Index tasks, const Body& body) {
  detail::run_tasks(
      context, team, tasks,
      [](const void* state, int worker, Index task) {
        (*static_cast<const Body*>(state))(worker, task);
      },
      &body);
}

/// As parallel_for, with `body(worker, range)` for each run of `size` numbers below `total`.
template <class Body>
void parallel_ranges(const Context& context, Team team, Index total, Index size, const Body& body) {
  parallel_for(context, team, ceil_div(total, size),
               [&](int worker, Index task) { body(worker, nth_range(task, size, total)); });
}

/// Orders tasks of uneven `cost` for parallel_for, so that each worker begins with its heaviest.
/// Equal tasks keep their order, which is that of their data.
template <class Task>
std::vector<Task> deal_heaviest_first(std::vector<Task> tasks, int workers) {
  std::ranges::stable_sort(tasks, std::ranges::greater(), &Task::cost);
  std::vector<Task> dealt;
  dealt.reserve(tasks.size());
  for (int worker = 0; worker < workers; ++worker) {
    for (std::size_t i = worker; i < tasks.size(); i += workers) dealt.push_back(tasks[i]);
  }
  return dealt;
}

}  // namespace gatherops
