#include "core/parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <vector>

#include "core/simulation.h"
#include "gatherops/thread_pool.h"

namespace gatherops {
namespace {

// Roughly what a core gets through while another is being woken.
constexpr double kMinWorkPerThread = 1 << 16;
constexpr Index kTinyTask = 5;

thread_local int fine_splittings = 0;

Executor& executor_of(const Context& context) {
  if (context.executor != nullptr) return *context.executor;
  // Never destroyed: other threads and static destructors may still call in at exit.
  static auto* const shared = new ThreadPool();
  return *shared;
}

struct alignas(64) TaskRun {
  std::atomic<Index> next;
  Index end = 0;
};

std::fenv_t float_environment() {
  std::fenv_t environment;
  std::fegetenv(&environment);
  return environment;
}

struct Schedule {
  std::vector<TaskRun> runs;
  detail::TaskFunction function;
  const void* state;
  std::fenv_t callers_environment = float_environment();
};

void work(void* opaque, int worker) noexcept {
  auto& [runs, function, state, callers_environment] = *static_cast<Schedule*>(opaque);
  // Each thread has its own rounding and flush-to-zero modes, and any may take any task.
  const std::fenv_t own_environment = float_environment();
  std::fesetenv(&callers_environment);
  for (std::size_t turn = 0; turn < runs.size(); ++turn) {
    TaskRun& run = runs[(worker + turn) % runs.size()];
    // A read first, as a write would take a finished run's cache line from every other core.
    if (run.next.load(std::memory_order_relaxed) >= run.end) continue;
    for (Index task = run.next++; task < run.end; task = run.next++) function(state, worker, task);
  }
  std::fesetenv(&own_environment);
}

}  // namespace

FineSplitting::FineSplitting() { ++fine_splittings; }
FineSplitting::~FineSplitting() { --fine_splittings; }

Index task_size(Index usual) { return fine_splittings > 0 ? std::min(usual, kTinyTask) : usual; }

int available_threads(const Context& context) {
  if (const auto* const simulation = SimulatedThreads::current()) return simulation->threads();
  return std::max(executor_of(context).num_threads(), 1);
}

int useful_threads(int available, double work) {
  const double least = fine_splittings > 0 ? 1 : kMinWorkPerThread;
  return static_cast<int>(std::clamp<double>(work / least, 1, available));
}

Range detail::first_tasks(int worker, int workers, Index tasks) {
  const auto start = [&](Index n) { return n * (tasks / workers) + std::min(n, tasks % workers); };
  return {.begin = start(worker), .end = start(worker + 1)};
}

void detail::run_tasks(const Context& context, Team team, Index tasks, TaskFunction function,
                       const void* state) {
  const auto workers = team.size = static_cast<int>(std::min<Index>(team.size, tasks));
  if (workers <= 1) {
    for (Index task = 0; task < tasks; ++task) function(state, 0, task);
    return;
  }
  if (auto* const simulation = SimulatedThreads::current())
    return simulation->replay(team, tasks, function, state);
  Schedule schedule{.runs = std::vector<TaskRun>(workers), .function = function, .state = state};
  for (int worker = 0; worker < workers; ++worker) {
    const Range own = first_tasks(worker, workers, tasks);
    schedule.runs[worker].next.store(own.begin, std::memory_order_relaxed);
    schedule.runs[worker].end = own.end;
  }
  executor_of(context).run(workers, work, &schedule);
}

}  // namespace gatherops
