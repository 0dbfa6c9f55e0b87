// find and unique, with a thread for each row.

#include "core/new_tensor.h"
#include "cuda/for_each.h"
#include "cuda/sort.h"
#include "cuda/views.h"
#include "ops/sparse/lookup/cuda/choose.h"
#include "ops/sparse/lookup/unique_result.h"

namespace gatherops::sparse {

using namespace cuda;  // NOLINT(google-build-using-namespace)

namespace {

struct RowTable {
  StackReader<View<2>> coords;
  RowSlots slots;
  std::uint32_t* entries;

  [[nodiscard]] GATHEROPS_DEVICE Index find(Index row) const {
    Index slot = slots.first(coords.hash(row));
    for (; entries[slot] != RowSlots::kFree; slot = slots.after(slot)) {
      if (coords.same(entries[slot], row)) return entries[slot];
    }
    return -1;
  }
};

RowTable table_of_rows(Queue& queue, const Stack& coords, Index rows) {
  const RowSlots slots(rows);
  const RowTable table{StackReader<View<2>>(coords), slots,
                       queue.scratch<std::uint32_t>(slots.size())};
  fill(table.entries, 0xFF, slots.size() * sizeof(std::uint32_t), queue.context().stream);
  for_each(queue, rows, [=] __device__(Index row) {
    const auto own = static_cast<std::uint32_t>(row);
    for (Index slot = slots.first(table.coords.hash(row));; slot = slots.after(slot)) {
      const std::uint32_t held = atomic_swap_if(table.entries + slot, RowSlots::kFree, own);
      if (held == RowSlots::kFree) return;
      if (table.coords.same(held, row)) return atomic_min(table.entries + slot, own);
    }
  });
  return table;
}

}  // namespace

void find_cuda(Queue& queue, const FindCall& call, const Config& /*config*/) {
  const Index known = call.coords.upper.shape()[0];
  const RowTable table = table_of_rows(queue, call.coords, known);
  const View<1> rows = call.rows;
  for_each(queue, call.rows.shape()[0],
           [=] __device__(Index query) { *rows.at<Index>(query) = table.find(known + query); });
}

/// Waits for the stream once.
UniqueResult unique_cuda(Queue& queue, const UniqueCall& call, const Config& /*config*/) {
  const Index rows = call.coords.rows();
  const RowTable table = table_of_rows(queue, call.coords, rows);
  const Tensor inverse = queue.result(DType::kInt64, {rows});
  auto* const links = data_of<Index>(inverse);
  auto* const numbers = queue.scratch<Index>(rows + 1);
  for_each(queue, rows + 1, [=] __device__(Index row) {
    if (row < rows) links[row] = table.find(row);
    numbers[row] = row < rows && links[row] == row ? 1 : 0;
  });
  exclusive_sum(queue, numbers, rows + 1);
  Index count = 0;
  copy_and_wait(&count, numbers + rows, sizeof(count), queue.context().stream);

  UniqueResult result =
      new_unique_result(call, count, inverse,
                        [&](DType dtype, const Dims& shape) { return queue.result(dtype, shape); });
  auto* const first_rows = data_of<Index>(result.distinct.first_rows);
  void* const coords = call.copies_coords ? result.coords.data() : nullptr;
  const DType dtype = result.coords.dtype();
  for_each(queue, rows, [=] __device__(Index row) {
    const Index first = links[row];
    links[row] = numbers[first];
    if (first != row) return;
    first_rows[numbers[row]] = row;
    if (coords != nullptr) copy_coordinate(table.coords, row, coords, dtype, numbers[row]);
  });
  return result;
}

}  // namespace gatherops::sparse
