#pragma once

#include <cstddef>
#include <source_location>
#include <vector>

#include "core/parallel.h"

namespace gatherops {

/// While it lives, this thread's calls plan for a number of threads, and run every task here, under
/// virtual clocks. The worker whose clock is earliest takes the next task, by parallel_for's rule,
/// and runs it under its own number. Work that each worker repeats is thus paid for.
class SimulatedThreads final : public Allocator {
 public:
  /// One parallel loop. Times are the thread's CPU time, in seconds.
  struct Region {
    std::source_location where;
    int workers;
    Index tasks;
    double before;    ///< Inside the library, since the last region.
    double work;      ///< The sum of its tasks.
    double makespan;  ///< With an assumed cost for each look at another worker's tasks.
  };

  /// Marks the time in which the thread is inside the library, and not in its caller.
  class InLibrary {
   public:
    InLibrary();
    ~InLibrary();
    InLibrary(const InLibrary&) = delete;
    InLibrary& operator=(const InLibrary&) = delete;

   private:
    SimulatedThreads* simulation_;
  };

  explicit SimulatedThreads(int threads);
  ~SimulatedThreads() override;
  SimulatedThreads(const SimulatedThreads&) = delete;
  SimulatedThreads& operator=(const SimulatedThreads&) = delete;

  /// The calling thread's, or null.
  static SimulatedThreads* current();

  void replay(Team team, Index tasks, detail::TaskFunction function, const void* state);
  /// It counts the scratch of contexts that have no allocator.
  void* allocate(std::size_t bytes) override;
  void deallocate(void* data, std::size_t bytes) noexcept override;

  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] const std::vector<Region>& regions() const { return regions_; }
  /// The time inside the library since the last region.
  [[nodiscard]] double serial_seconds() const { return serial_; }
  [[nodiscard]] std::size_t peak_scratch() const { return peak_; }

 private:
  /// The time since the last lap, less the cost of reading the clock.
  double lap();

  int threads_;
  SimulatedThreads* outer_;
  int depth_ = 0;
  double last_reading_ = 0;
  double reading_cost_ = 0;
  double serial_ = 0;
  std::vector<Region> regions_;
  std::size_t held_ = 0;
  std::size_t peak_ = 0;
};

}  // namespace gatherops
