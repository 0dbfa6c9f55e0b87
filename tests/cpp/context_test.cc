#include "gatherops/context.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <latch>
#include <thread>
#include <vector>

#include "core/parallel.h"
#include "expect_error.h"
#include "frontend/checker.h"
#include "gatherops/thread_pool.h"
#include "simd/backends.h"

namespace gatherops {
namespace {

bool runs_each_task_once(Executor* executor, int workers, Index tasks) {
  std::vector<std::atomic<int>> runs(tasks);
  parallel_for({.executor = executor}, workers, tasks,
               [&](int /*worker*/, Index task) { ++runs[task]; });
  return std::ranges::all_of(runs, [](const auto& count) { return count == 1; });
}

/// Returns only if `count` threads run at once.
void meet(ThreadPool& pool, int count) {
  std::latch everyone(count);
  pool.run(
      count,
      [](void* latch, int /*index*/) noexcept {
        static_cast<std::latch*>(latch)->arrive_and_wait();
      },
      &everyone);
}

TEST(ThreadPool, RunsEachTaskOnce) {
  ThreadPool pool(3);
  meet(pool, 3);
  for (const int workers : {1, 2, 3, 8}) {
    for (const Index tasks : {0, 1, 2, 7, 1000}) {
      EXPECT_TRUE(runs_each_task_once(&pool, workers, tasks));
    }
  }
}

TEST(ThreadPool, WakesThreadsThatHaveStoppedSpinning) {
  ThreadPool pool(2);
  for (int pause = 0; pause < 600; pause += 20) {
    meet(pool, 2);
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    EXPECT_TRUE(runs_each_task_once(&pool, 2, 9));
  }
}

TEST(ThreadPool, TheSharedPoolServesSeveralCallers) {
  std::atomic<int> successes = 0;
  {
    std::vector<std::jthread> callers(4);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        for (int i = 0; i < 100; ++i) successes += runs_each_task_once(nullptr, 3, 50) ? 1 : 0;
      });
    }
  }
  EXPECT_EQ(successes, 400);
}

TEST(ThreadPool, ATaskMayUseThePoolItself) {
  ThreadPool pool(2);
  std::atomic<int> successes = 0;
  parallel_for({.executor = &pool}, 2, 4, [&](int /*worker*/, Index /*task*/) {
    successes += runs_each_task_once(&pool, 2, 9) ? 1 : 0;
  });
  EXPECT_EQ(successes, 4);
}

TEST(ThreadPool, WorkersRoundAsTheCallerDoesUntilTheCallEnds) {
  ThreadPool pool(3);
  meet(pool, 3);  // A thread that started later would inherit the mode.
  std::latch during(3);
  std::fesetround(FE_UPWARD);
  parallel_for({.executor = &pool}, 3, 3, [&](int /*worker*/, Index /*task*/) {
    during.arrive_and_wait();
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
  });
  std::fesetround(FE_TONEAREST);

  std::latch after(3);
  const auto expect_nearest = [](void* latch, int /*index*/) noexcept {
    static_cast<std::latch*>(latch)->arrive_and_wait();
    EXPECT_EQ(std::fegetround(), FE_TONEAREST);
  };
  pool.run(3, expect_nearest, &after);
}

TEST(ThreadPool, HasThreadsAgainAfterFork) {
#ifdef GATHEROPS_EMULATED
  GTEST_SKIP() << "qemu-user aborts when a forked child starts a thread";
#endif
  ThreadPool pool(2);
  meet(pool, 2);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet(pool, 2);
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(ThreadPool, NeedsAThread) {
  EXPECT_TRUE(fails_with("at least 1, got 0", [] { const ThreadPool pool(0); }));
}

TEST(Backends, AreFoundByName) {
  for (const CpuBackend backend : available_cpu_backends()) {
    EXPECT_EQ(simd::backend_named(name_of(backend), "x"), backend);
  }
  EXPECT_EQ(simd::backend_named("Baseline", "x"), CpuBackend::kBaseline);
  EXPECT_TRUE(fails_with("reference), got 'mmx'", [] { simd::backend_named("mmx", "x"); }));
}

TEST(Backends, OneThatCannotRunIsRefused) {
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  const Context context{.cpu_backend = static_cast<CpuBackend>(99)};
  EXPECT_TRUE(
      fails_with("one that this machine runs", [&] { (void)Checker("op").cpu_backend(context); }));
}

}  // namespace
}  // namespace gatherops
