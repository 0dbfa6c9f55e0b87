#include "gatherops/thread_pool.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/text.h"
#include "gatherops/error.h"

namespace gatherops {
namespace {

int usable_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

}  // namespace

/// The threads and locks of one process. A forked child has neither the threads nor a sound view of
/// the locks, so it abandons its parent's crew and starts its own.
class ThreadPool::Crew {
 public:
  explicit Crew(int helpers) {
    threads_.reserve(helpers);
    try {
      for (int i = 0; i < helpers; ++i) threads_.emplace_back([this] { help(); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
  }

  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  ~Crew() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    work_posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  [[nodiscard]] bool in_this_process() const { return process_ == getpid(); }

  /// Returns false, having run nothing, if another call has the crew.
  bool try_run(int count, Job job, void* state) {
    std::unique_lock lock(mutex_);
    if (job_ != nullptr) return false;
    job_ = job;
    state_ = state;
    unclaimed_ = unfinished_ = count;
    work_posted_.notify_all();
    drain(lock);
    work_done_.wait(lock, [this] { return unfinished_ == 0; });
    job_ = nullptr;
    return true;
  }

 private:
  void help() {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      drain(lock);
      work_posted_.wait(lock, [this] { return stopping_ || unclaimed_ > 0; });
    }
  }

  void drain(std::unique_lock<std::mutex>& lock) {
    while (unclaimed_ > 0) {
      const int index = --unclaimed_;
      lock.unlock();
      job_(state_, index);
      lock.lock();
      if (--unfinished_ == 0) work_done_.notify_one();
    }
  }

  pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable work_posted_;
  std::condition_variable work_done_;
  Job job_ = nullptr;
  void* state_ = nullptr;
  int unclaimed_ = 0;
  int unfinished_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

ThreadPool::ThreadPool() : ThreadPool(usable_cores()) {}

ThreadPool::ThreadPool(int num_threads) : num_threads_(num_threads) {
  if (num_threads < 1) {
    throw Error(Error::Kind::kValue,
                concat("ThreadPool: num_threads must be at least 1, got ", num_threads));
  }
}

ThreadPool::~ThreadPool() {
  const Crew* crew = crew_.load();
  if (crew != nullptr && crew->in_this_process()) delete crew;
}

ThreadPool::Crew& ThreadPool::crew_of_this_process() {
  Crew* current = crew_.load();
  if (current != nullptr && current->in_this_process()) return *current;
  // No lock here: one held by another thread during a fork would stay held in the child.
  auto fresh = std::make_unique<Crew>(num_threads_ - 1);
  return crew_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

void ThreadPool::run(int count, Job job, void* state) {
  if (count > 1 && num_threads_ > 1 && crew_of_this_process().try_run(count, job, state)) return;
  for (int index = 0; index < count; ++index) job(state, index);
}

}  // namespace gatherops
