#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "core/parallel.h"
#include "core/scratch.h"

namespace gatherops {

namespace detail {

/// Passes requests on to a context's allocator, and adds them up.
class Tally final : public Allocator {
 public:
  explicit Tally(const Context& context) : source_(allocator_of(context)) {}

  void* allocate(std::size_t bytes) override {
    total_ += static_cast<Index>(bytes);
    return source_.allocate(bytes);
  }
  void deallocate(void* data, std::size_t bytes) noexcept override {
    source_.deallocate(data, bytes);
  }
  [[nodiscard]] Index total() const { return total_; }

 private:
  Allocator& source_;
  Index total_ = 0;
};

/// Hands out a block that is known to be large enough.
class Arena final : public Allocator {
 public:
  explicit Arena(std::byte* block) : next_(block) {}

  void* allocate(std::size_t bytes) override { return std::exchange(next_, next_ + bytes); }
  void deallocate(void* /*data*/, std::size_t /*bytes*/) noexcept override {}

 private:
  std::byte* next_;
};

inline Context with_allocator(Context context, Allocator& allocator) {
  context.allocator = &allocator;
  return context;
}

}  // namespace detail

/// Objects that `build(context, place)` emplaces alike, and whose only memory is
/// scratch that they take while they are built. The first is built at once, which shows what each
/// needs. The others are built at first use, so on the thread that uses them, and cannot fail.
template <class Worker, class Build>
class Workers {
 public:
  Workers(const Context& context, Build build)
      : context_(context), build_(build), tally_(context), block_(context, 0) {
    build_(detail::with_allocator(context, tally_), first_);
  }

  [[nodiscard]] Index bytes_each() const { return tally_.total(); }

  /// Call once, on the calling thread.
  void reserve(Index count) {
    if (count <= 1) return;
    block_ = Scratch<std::byte>(context_, (count - 1) * bytes_each());
    others_ = std::vector<Other>(count - 1);
  }

  Worker& operator[](Index number) {
    std::optional<Worker>& worker = number == 0 ? first_ : others_[number - 1].worker;
    if (!worker) {
      auto& arena = others_[number - 1].arena.emplace(block_.data() + (number - 1) * bytes_each());
      build_(detail::with_allocator(context_, arena), worker);
    }
    return *worker;  // NOLINT(bugprone-unchecked-optional-access)
  }

 private:
  struct alignas(64) Other {
    Other() {}  // NOLINT(modernize-use-equals-default): that would zero the worker's room.
    std::optional<detail::Arena> arena;
    std::optional<Worker> worker;
  };

  const Context& context_;
  Build build_;
  detail::Tally tally_;
  std::optional<Worker> first_;
  Scratch<std::byte> block_;
  std::vector<Other> others_;
};

/// Workers that are each a `Worker(context, arguments...)`. None may keep its context.
template <class Worker, class... Arguments>
auto make_workers(const Context& context, const Arguments&... arguments) {
  const auto build = [&arguments...](const Context& own, std::optional<Worker>& place) {
    place.emplace(own, arguments...);
  };
  return Workers<Worker, decltype(build)>(context, build);
}

/// Gives each thread a `Worker(context, arguments...)`, and calls `worker.run(task)` for each task.
template <class Worker, class... Arguments>
void run_workers(const Context& context, Team team, Index tasks, const Arguments&... arguments) {
  if (tasks == 0) return;
  if (tasks < team.size) team.size = static_cast<int>(tasks);
  auto workers = make_workers<Worker>(context, arguments...);
  workers.reserve(team.size);
  parallel_for(context, team, tasks, [&](int worker, Index task) { workers[worker].run(task); });
}

}  // namespace gatherops
