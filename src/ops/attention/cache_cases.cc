#include "ops/attention/cache_cases.h"

#include <array>

#include "core/text.h"
#include "ops/attention/append_plan.h"

namespace gatherops::conformance {
namespace {

/// Distinct slots, with gaps between them and -1 for some tokens.
std::vector<Index> draw_slots(Random& random, Index capacity) {
  std::vector<Index> slots;
  for (Index slot = capacity - 1; slot >= 0; slot -= random.integer(1, 3))
    slots.push_back(random.chance(0.2) ? -1 : slot);
  return slots;
}

Case write_case(int index, std::optional<DType> dtype = {}) {
  Operands draft(index, dtype);
  draft.aligned = index % 3 == 0;
  const Dims pool{draft.random.integer(1, 9), draft.random.integer(1, 16),
                  draft.random.integer(1, 3)};
  const std::vector<Index> slots = draw_slots(draft.random, pool[0] * pool[1]);
  const bool converts = index % 2 == 1;
  const DType stored = converts ? draw_cache_dtype(draft.random, draft.dtype) : draft.dtype;
  for (const char* name : {"k", "v"}) {
    const Index channels = round_up(draft.random.integer(1, 40), draft.aligned ? 8 : 1);
    draft.add_random(name, draft.dtype, {std::ssize(slots), pool[2], channels});
    draft.add_random(concat(name, "_cache"), stored, with_last(pool, channels));
    draft.list.back().in_place = true;
  }
  draft.add_indices("slots", {std::ssize(slots)}, slots);
  std::array<DraftScale, 2> scales{};
  // Some values saturate in 8 bits.
  if (converts)
    scales = {DraftScale::draw(draft, "k_scale", pool[2], 0.003),
              DraftScale::draw(draft, "v_scale", pool[2], 0.01)};
  return {concat("case ", index), std::move(draft.list), [=](const Context& context, Views views) {
            write_kv_cache(context, views[0], views[2], views[1], views[3], views[4],
                           scales[0].among(views), scales[1].among(views));
          }};
}

Case scale_choosing_case(int index) {
  Operands draft(index);
  const Dims pool{draft.random.integer(1, 4), draft.random.integer(1, 9),
                  draft.random.integer(1, 3)};
  const std::vector<Index> slots = draw_slots(draft.random, pool[0] * pool[1]);
  const DType stored = draft.random.pick({DType::kFloat8E4M3, DType::kInt8});
  for (const char* name : {"k", "v"}) {
    const Index channels = draft.random.integer(1, 70);
    draft.add_random(name, draft.dtype, {std::ssize(slots), pool[2], channels});
    draft.add_random(concat(name, "_cache"), stored, with_last(pool, channels));
    draft.list.back().in_place = true;
    draft.add_random(concat(name, "_scale"), DType::kFloat32, pool);
    draft.list.back().in_place = true;
  }
  draft.add_indices("slots", {std::ssize(slots)}, slots);
  return {concat("case ", index), std::move(draft.list), [](const Context& context, Views views) {
            write_kv_cache(context, views[0], views[3], views[1], views[4], views[6],
                           TokenScales{views[2], views[5]});
          }};
}

/// A few blocks, so that sequences often share slots.
Case append_plan_case(int index) {
  Operands operands(index);
  Random& random = operands.random;
  const Index batch = random.integer(0, 5);
  const attend::AppendSizes sizes{.queries = random.integer(0, 4),
                                  .new_tokens = random.integer(0, 9),
                                  .blocks = batch + 1,
                                  .page_size = random.pick({1, 4, 40})};
  const Index pages = ceil_div(20, sizes.page_size);
  const Dims angles{batch, sizes.new_tokens + random.integer(0, 2), random.integer(0, 9)};
  const auto draw = [&](const char* name, const Dims& shape, Index highest) {
    std::vector<Index> values(element_count(shape));
    for (Index& value : values) value = random.integer(0, highest);
    operands.add_indices(name, shape, values);
  };
  draw("cache_seqlens", {batch}, 11);
  draw("block_table", {batch, pages}, batch);
  for (const char* name : {"cos", "sin"})
    operands.add_random(name, operands.dtype, {22, angles[2]});
  for (const char* name : {"cos rows", "sin rows"}) operands.add(name, operands.dtype, angles);
  operands.add("slots", DType::kInt64, {batch * sizes.new_tokens});
  operands.add("kv_lens", DType::kInt64, {batch});
  operands.add("cu_seqlens_q", DType::kInt64, {batch + 1});
  operands.add("cache_rows", DType::kInt64, {batch});
  const bool has_table = pages > 1 || random.chance(0.5);
  return {.description = concat("case ", index),
          .operands = std::move(operands.list),
          .call = [sizes, has_table](const Context& context, Views views) {
            attend::plan_cache_append(
                context, {.cache_seqlens = views[0],
                          .block_table = has_table ? std::optional(views[1]) : std::nullopt,
                          .angles = {{{views[2], views[4]}, {views[3], views[5]}}},
                          .sizes = sizes,
                          .slots = views[6],
                          .kv_lens = views[7],
                          .cu_seqlens_q = views[8],
                          .cache_rows = views[9]});
          }};
}

}  // namespace

DType draw_cache_dtype(Random& random, DType data) {
  if (random.chance(0.7)) return random.pick({DType::kFloat8E4M3, DType::kInt8});
  return data == DType::kFloat32 ? random.pick({DType::kFloat16, DType::kBFloat16}) : data;
}

std::vector<Suite> cache_write_suites() {
  return {{"write_kv_cache", 48, [](int index) { return write_case(index); }},
          {"float64_write", 3, [](int index) { return write_case(index, DType::kFloat64); }},
          {"write_token_scales", 16, scale_choosing_case},
          {.name = "plan_cache_append",
           .cases = 20,
           .make_case = append_plan_case,
           .uses_threads = false}};
}

}  // namespace gatherops::conformance
