#include "core/simulation.h"

#include <algorithm>
#include <ctime>
#include <functional>
#include <queue>
#include <utility>

#include "core/scratch.h"

namespace gatherops {
namespace {

// Assumed: the cache miss of looking at another worker's tasks.
constexpr double kVisitSeconds = 50e-9;

thread_local SimulatedThreads* current_simulation = nullptr;

}  // namespace

SimulatedThreads::InLibrary::InLibrary() : simulation_(current_simulation) {
  if (simulation_ != nullptr && simulation_->depth_++ == 0) simulation_->lap();
}

SimulatedThreads::InLibrary::~InLibrary() {
  if (simulation_ != nullptr && --simulation_->depth_ == 0)
    simulation_->serial_ += simulation_->lap();
}

SimulatedThreads::SimulatedThreads(int threads)
    : threads_(threads), outer_(std::exchange(current_simulation, this)) {
  double least = 1;
  for (int i = 0; i < 100; ++i) least = std::min(least, lap());
  reading_cost_ = least;
}

SimulatedThreads::~SimulatedThreads() { current_simulation = outer_; }

SimulatedThreads* SimulatedThreads::current() { return current_simulation; }

double SimulatedThreads::lap() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  const double reading = static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
  return std::max(reading - std::exchange(last_reading_, reading) - reading_cost_, 0.0);
}

void SimulatedThreads::replay(Team team, Index tasks, detail::TaskFunction function,
                              const void* state) {
  const int workers = team.size;
  Region region{team.where, workers, tasks, std::exchange(serial_, 0) + lap(), 0, 0};
  std::vector<Range> runs(workers);
  std::vector<int> turns(workers, 0);
  using Clock = std::pair<double, int>;
  std::priority_queue<Clock, std::vector<Clock>, std::greater<>> clocks;
  for (int worker = 0; worker < workers; ++worker) {
    runs[worker] = detail::first_tasks(worker, workers, tasks);
    clocks.emplace(0, worker);
  }
  while (!clocks.empty()) {
    const auto [now, worker] = clocks.top();
    clocks.pop();
    Range& run = runs[(worker + turns[worker]) % workers];
    if (!run.empty()) {
      lap();
      function(state, worker, run.begin++);
      const double seconds = lap();
      region.work += seconds;
      clocks.emplace(now + seconds, worker);
    } else if (++turns[worker] < workers) {
      clocks.emplace(now + kVisitSeconds, worker);
    } else {
      region.makespan = now;
    }
  }
  regions_.push_back(region);
  lap();
}

void* SimulatedThreads::allocate(std::size_t bytes) {
  void* const data = heap_allocator().allocate(bytes);
  held_ += bytes;
  peak_ = std::max(peak_, held_);
  return data;
}

void SimulatedThreads::deallocate(void* data, std::size_t bytes) noexcept {
  held_ -= bytes;
  heap_allocator().deallocate(data, bytes);
}

}  // namespace gatherops
