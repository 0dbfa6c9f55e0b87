// The front end of plan_cache_append, and its CPU kernel.

#include "ops/attention/append_plan.h"

#include <cstring>
#include <vector>

#include "core/element.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"

namespace gatherops::attend {
namespace {

constexpr std::string_view kAppendOp = "flash_attn_with_kvcache";

void check_append_sizes(const Checker& check, const AppendSizes& sizes) {
  const Dims all{sizes.queries, sizes.new_tokens, sizes.blocks, sizes.page_size - 1};
  const auto slots = checked_mul_add(sizes.blocks, sizes.page_size);
  if (std::ranges::min(all) < 0 || std::ranges::max(all) > kFarthest ||
      slots.value_or(kFar) >= kFar)
    check.fail("the cache must have pages of 1 or more, and sizes must be from 0 to 2^58");
}

void check_angles(Checker& check, const Argument& table, const MutableTensorView& rows,
                  const AppendCall& call) {
  check.input(table);
  check.output({"the rotary rows", rows});
  check.floating(table);
  check.rank(table, 2, "[positions, pairs]");
  check.rank({"the rotary rows", rows}, 3, "[B, steps, pairs]");
  check.like({"the rotary rows", rows}, table,
             {call.batch(), rows.shape()[1], table.view.shape()[1]}, "[B, steps, pairs]");
}

void check_positions(const Checker& check, const AngleRows& angles,
                     const std::vector<Index>& lengths) {
  const Index rows = angles.table.shape()[0];
  const Index steps = angles.rows.shape()[1];
  for (const Index length : lengths) {
    if (steps == 0 || (length >= 0 && length <= rows - steps)) continue;
    check.fail("positions must lie within the ", rows, " rows of rotary_cos and rotary_sin, got ",
               steps, " from ", length, " on");
  }
}

}  // namespace

void plan_cache_append(const Context& context, const AppendCall& call) {
  Checker check(kAppendOp);
  check.index_vector({"cache_seqlens", call.cache_seqlens}, "[B]");
  const Index batch = call.batch();
  if (call.block_table) {
    const Argument table{"block_table", *call.block_table};
    check.input(table);
    check.index(table);
    check.rank(table, 2, "[B, pages]");
    check.shape(table, {batch, call.pages()}, "[B, pages]");
  }
  check_append_sizes(check, call.sizes);
  check_angles(check, {"rotary_cos", call.angles[0].table}, call.angles[0].rows, call);
  check_angles(check, {"rotary_sin", call.angles[1].table}, call.angles[1].rows, call);
  const auto check_result = [&](std::string_view name, const MutableTensorView& view, Index size) {
    check.output({name, view});
    check.dtype({name, view}, DType::kInt64);
    check.shape({name, view}, {size}, "[size]");
  };
  check_result("slots", call.slots, checked_mul_add(batch, call.sizes.new_tokens).value_or(-1));
  check_result("kv_lens", call.kv_lens, batch);
  check_result("cu_seqlens_q", call.cu_seqlens_q, batch + 1);
  check_result("cache_rows", call.cache_rows, batch);
  if (!checked_mul_add(batch, call.sizes.queries)) check.fail("q must have fewer than 2^63 tokens");
  if (check.on_gpu() && check.reads_indices(context)) {
    const std::vector<Index> lengths = load_indices(cuda::on_host(context, call.cache_seqlens));
    for (const AngleRows& angles : call.angles) check_positions(check, angles, lengths);
  }
  Dispatcher dispatcher(check, context);
  check.on_gpu() ? dispatcher.run(kCudaAppendPlan, call) : dispatcher.run(kCpuAppendPlan, call);
}

void plan_append_reference(const Context& /*context*/, const AppendCall& call,
                           const Config& /*config*/) {
  std::vector<Index> lengths = load_indices(call.cache_seqlens);
  // On this copy, so that no later change to the tensor can lead outside the tables.
  for (const AngleRows& angles : call.angles) check_positions(Checker(kAppendOp), angles, lengths);
  for (Index& length : lengths) length = capped_length(length);
  const auto length_of = [&](Index b) { return lengths[b]; };
  const auto block_of = [&](Index b, Index page) {
    const auto& table = call.block_table;
    return table ? load_index(*table, b * table->strides()[0] + page * table->strides()[1]) : b;
  };
  const auto entry = [](const MutableTensorView& vector, Index i) -> Index& {
    return static_cast<Index*>(vector.data())[i * vector.strides()[0]];
  };
  const AppendSizes& sizes = call.sizes;
  entry(call.cu_seqlens_q, 0) = 0;
  for (Index b = 0; b < call.batch(); ++b) {
    entry(call.cu_seqlens_q, b + 1) = (b + 1) * sizes.queries;
    entry(call.kv_lens, b) = lengths[b] + sizes.new_tokens;
    entry(call.cache_rows, b) = b;
    for (Index step = 0; step < sizes.new_tokens; ++step) {
      entry(call.slots, b * sizes.new_tokens + step) =
          slot_of_new_token(sizes, call.batch(), call.pages(), b, step, length_of, block_of);
    }
    for (const auto& [table, rows] : call.angles) {
      const Index pairs = rows.shape()[2];
      const Index size = size_of(rows.dtype());
      for (Index step = 0; step < rows.shape()[1] && pairs > 0; ++step) {
        std::byte* const to = element_at(rows, (b * rows.shape()[1] + step) * pairs);
        const std::byte* const from = element_at(table, (lengths[b] + step) * pairs);
        for (Index pair = 0; pair < pairs; ++pair)
          std::memcpy(to + pair * rows.strides()[2] * size, from + pair * table.strides()[1] * size,
                      size);
      }
    }
  }
}

}  // namespace gatherops::attend
