// find and unique. The table holds only rows, and compares their coordinates where they lie.

#include <atomic>
#include <numeric>
#include <vector>

#include "core/config.h"
#include "core/matrix.h"
#include "core/new_tensor.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/sparse/lookup/unique_result.h"

namespace gatherops::sparse {
namespace {

class LowestRows {
 public:
  LowestRows(const Context& context, const Stack& coords, Index rows)
      : context_(context),
        coords_(coords),
        slots_(rows),
        table_(context, slots_.size()),
        threads_(useful_threads(context, 32.0 * static_cast<double>(coords.rows()))) {
    for_each_run(slots_.size(),
                 [&](Range run) { std::fill_n(&table_[run.begin], run.size(), RowSlots::kFree); });
  }

  template <class Body>
  void for_each_run(Index count, const Body& body) const {
    parallel_ranges(context_, threads_, count, run_size_, [&](int, Range run) { body(run); });
  }

  /// Calls `body(row, slot)` with each row's first slot, which is by then on its way to the cache.
  template <class Body>
  void for_each_hashed(Range rows, const Body& body) const {
    for_each_run(rows.size(), [&](Range run) {
      std::array<Index, 32> slots{};
      for (const Range batch : Parts({rows.begin + run.begin, rows.begin + run.end}, 32)) {
        for (Index i = 0; i < batch.size(); ++i) {
          slots[i] = slots_.first(coords_.hash(batch.begin + i));
          __builtin_prefetch(&table_[slots[i]]);
        }
        for (Index i = 0; i < batch.size(); ++i) body(batch.begin + i, slots[i]);
      }
    });
  }

  /// Returns the slot of the row's coordinate.
  Index insert(Index row, Index slot) const {  // NOLINT(modernize-use-nodiscard)
    constexpr auto kRelaxed = std::memory_order_relaxed;
    const auto own = static_cast<std::uint32_t>(row);
    for (;; slot = slots_.after(slot)) {
      const std::atomic_ref entry(table_[slot]);
      std::uint32_t held = entry.load(kRelaxed);
      if (held == RowSlots::kFree && entry.compare_exchange_strong(held, own, kRelaxed))
        return slot;
      if (!coords_.same(held, row)) continue;
      while (own < held && !entry.compare_exchange_weak(held, own, kRelaxed)) {
      }
      return slot;
    }
  }

  [[nodiscard]] Index find(Index row, Index slot) const {
    for (; table_[slot] != RowSlots::kFree; slot = slots_.after(slot)) {
      if (coords_.same(table_[slot], row)) return table_[slot];
    }
    return -1;
  }

  [[nodiscard]] std::uint32_t* table() const { return table_.data(); }
  [[nodiscard]] Index run_size() const { return run_size_; }

 private:
  const Context& context_;
  StackReader<Matrix> coords_;
  RowSlots slots_;
  Scratch<std::uint32_t> table_;
  int threads_;
  Index run_size_ = task_size(4096);
};

}  // namespace

void find_hash(const Context& context, const FindCall& call, const Config& /*config*/) {
  const Index known = call.coords.upper.shape()[0];
  const LowestRows lowest(context, call.coords, known);
  lowest.for_each_hashed({0, known}, [&](Index row, Index slot) { lowest.insert(row, slot); });
  const Matrix rows(call.rows);
  lowest.for_each_hashed({known, call.coords.rows()}, [&](Index row, Index slot) {
    *rows.at<Index>(row - known) = lowest.find(row, slot);
  });
}

UniqueResult unique_hash(const Context& context, const UniqueCall& call, const Config& /*config*/) {
  const Index rows = call.coords.rows();
  const auto make = [&](DType dtype, const Dims& shape) {
    return new_tensor(context, dtype, shape);
  };
  const Tensor inverse = make(DType::kInt64, {rows});
  // In turn, each row's slot, its coordinate's first row, and that one's number.
  auto* const links = data_of<Index>(inverse);
  const LowestRows lowest(context, call.coords, rows);
  lowest.for_each_hashed({0, rows},
                         [&](Index row, Index slot) { links[row] = lowest.insert(row, slot); });

  std::uint32_t* const table = lowest.table();
  std::vector<Index> firsts_before(ceil_div(rows, lowest.run_size()) + 1);
  lowest.for_each_run(rows, [&](Range run) {
    Index firsts = 0;
    for (Index row = run.begin; row < run.end; ++row) {
      links[row] = table[links[row]];
      firsts += Index{links[row] == row};
    }
    firsts_before[run.begin / lowest.run_size() + 1] = firsts;
  });
  std::partial_sum(firsts_before.begin(), firsts_before.end(), firsts_before.begin());

  UniqueResult result = new_unique_result(call, firsts_before.back(), inverse, make);
  const StackReader<Matrix> coords(call.coords);
  std::uint32_t* const numbers = table;  // The slots have served.
  lowest.for_each_run(rows, [&](Range run) {
    Index number = firsts_before[run.begin / lowest.run_size()];
    for (Index row = run.begin; row < run.end; ++row) {
      if (links[row] != row) continue;
      data_of<Index>(result.distinct.first_rows)[number] = row;
      if (call.copies_coords)
        copy_coordinate(coords, row, result.coords.data(), result.coords.dtype(), number);
      numbers[row] = static_cast<std::uint32_t>(number++);
    }
  });
  lowest.for_each_run(rows, [&](Range run) {
    for (Index row = run.begin; row < run.end; ++row) links[row] = numbers[links[row]];
  });
  return result;
}

}  // namespace gatherops::sparse
