#include "gatherops/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/cpu_quota.h"
#include "core/text.h"
#include "gatherops/error.h"

namespace gatherops {
namespace {

// Longer than the gap between most of a network's calls, and than waking a thread takes.
constexpr std::chrono::microseconds kSpinTime{200};

int allowed_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

int usable_cores() { return std::min(allowed_cores(), cpu_quota().value_or(INT_MAX)); }

/// Changes in a forked child. getpid would cost a system call for each loop.
int current_process() {
  static std::atomic<int> forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

/// Where threads wait for a change to some atomics: they spin for a while, and then sleep.
class WaitingRoom {
 public:
  explicit WaitingRoom(bool spins) : spins_(spins) {}

  template <class Condition>
  void wait_until(const Condition& holds) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (spins_ && std::chrono::steady_clock::now() < deadline) {
      for (int i = 0; i < 64; ++i) {
        if (holds()) return;
        relax();
      }
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  /// Call after the change.
  void wake() {
    if (sleepers_ == 0) return;
    // A sleeper holds the lock from its last look until it sleeps.
    {
      const std::scoped_lock lock(mutex_);
    }
    changed_.notify_all();
  }

 private:
  bool spins_;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

/// The threads and locks of one process. A forked child has neither the threads nor a sound view of
/// the locks, so it abandons its parent's crew and starts its own.
class ThreadPool::Crew {
 public:
  /// Without a core each, a thread that spins would keep another from its work.
  Crew(int helpers, bool spins) : idle_(spins), caller_(spins) {
    threads_.reserve(helpers);
    try {
      for (int i = 0; i < helpers; ++i) threads_.emplace_back([this] { help(); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
  }

  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  ~Crew() {
    stopping_ = true;
    idle_.wake();
    for (std::thread& thread : threads_) thread.join();
  }

  [[nodiscard]] bool in_this_process() const { return process_ == current_process(); }

  /// Returns false, having run nothing, if another call has the crew.
  bool try_run(int count, Job job, void* state) {
    if (busy_.exchange(true)) return false;
    board_.job = job;
    board_.state = state;
    board_.unfinished.store(count, std::memory_order_relaxed);
    board_.unclaimed = count;
    idle_.wake();
    drain();
    caller_.wait_until([this] { return board_.unfinished == 0; });
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  /// On one cache line, so that a helper fetches all of it at once.
  struct alignas(64) Board {
    std::atomic<int> unclaimed = 0;  ///< Threads that come too late take it below zero.
    std::atomic<int> unfinished = 0;
    Job job = nullptr;  ///< Read only by a thread that holds a claim.
    void* state = nullptr;
  };

  void help() {
    while (!stopping_) {
      drain();
      idle_.wait_until([this] { return board_.unclaimed > 0 || stopping_; });
    }
  }

  void drain() {
    while (board_.unclaimed > 0) {
      const int index = --board_.unclaimed;
      if (index < 0) return;
      board_.job(board_.state, index);
      if (--board_.unfinished == 0) caller_.wake();
    }
  }

  Board board_;
  int process_ = current_process();
  std::atomic<bool> stopping_ = false;
  WaitingRoom idle_;
  WaitingRoom caller_;
  std::atomic<bool> busy_ = false;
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
  auto fresh = std::make_unique<Crew>(num_threads_ - 1, num_threads_ <= usable_cores());
  return crew_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

void ThreadPool::run(int count, Job job, void* state) {
  if (count > 1 && num_threads_ > 1 && crew_of_this_process().try_run(count, job, state)) return;
  for (int index = 0; index < count; ++index) job(state, index);
}

}  // namespace gatherops
