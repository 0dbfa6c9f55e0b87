#include "conformance/operands.h"
#include "core/text.h"
#include "gatherops/rope.h"

namespace gatherops::conformance {
namespace {

Case rope_case(int index) {
  Operands draft(index);
  Random& random = draft.random;
  const Index tokens = random.integer(0, random.pick({3, 20, 70, 70, 70, 70, 70, 70}));
  const Dims leading = random.chance(0.06) ? Dims{} : random.pick({Dims{tokens}, Dims{2, tokens}});
  draft.aligned = index % 4 == 0;
  const Index pairs =
      draft.aligned || random.chance(0.3) ? random.pick({16, 32, 64}) : random.integer(0, 40);
  const Index channels =
      2 * pairs + (draft.aligned ? random.pick({0, 0, 40}) : random.pick({0, 0, 1, 11}));
  const bool in_place = random.chance(0.5);
  const bool from_table = random.chance(0.5);
  const bool with_k = random.chance(0.7);
  const RopeOptions options{.interleaved = random.chance(0.5),
                            .backward = random.chance(0.3),
                            .per_channel = !from_table && random.chance(0.4)};

  const Dims stretched = leading.size() == 2 && random.chance(0.5) ? Dims{tokens} : leading;
  const DType angle_dtype = random.pick({DType::kFloat32, draft.dtype});
  if (from_table) {
    std::vector<Index> positions(element_count(stretched));
    for (Index& position : positions) position = random.integer(0, 9);
    draft.add_indices("positions", stretched, positions);
    draft.add_random("table", angle_dtype, {10, 2 * pairs});
  } else {
    const Dims shape = with_last(stretched, options.per_channel ? 2 * pairs : pairs);
    draft.add_random("cos", angle_dtype, shape);
    draft.add_random("sin", angle_dtype, shape);
  }

  const auto add_rotation = [&](const char* name) {
    const Dims shape = with_last(with_last(leading, random.integer(1, 6)), channels);
    const std::size_t input = draft.add_random(name, draft.dtype, shape);
    draft.list[input].in_place = in_place;
    return std::pair(input,
                     in_place ? input : draft.add(concat(name, "'s output"), draft.dtype, shape));
  };
  const auto q = add_rotation("q");
  const auto k = with_k ? add_rotation("k") : q;
  return {concat("case ", index, " (", draft.dtype, " q ", draft.list[q.first].shape, ")"),
          std::move(draft.list), [=](const Context& context, Views views) {
            std::optional<Rotation> keys;
            if (with_k) keys.emplace(views[k.first], views[k.second]);
            (from_table ? rope : apply_rope)(context, {views[q.first], views[q.second]}, keys,
                                             views[0], views[1], options);
          }};
}

Case table_case(int index) {
  Operands draft(index);
  const Index pairs = draft.random.integer(0, 20);
  draft.add("table", DType::kFloat32, {draft.random.integer(0, 50), 2 * pairs});
  draft.add_random("inv_freq", draft.dtype, {pairs});
  return {concat("case ", index), std::move(draft.list), [=](const Context& context, Views views) {
            RopeTableOptions options{.base = 500, .scale = 1.5};
            if (index % 2 == 0) options.inv_freq = views[1];
            rope_table(context, views[0], options);
          }};
}

}  // namespace

Suite rope_table_suite() { return {"rope_table", 10, table_case}; }
Suite rope_suite() { return {"rope", 200, rope_case}; }

std::vector<Suite> rope_suites() { return {rope_suite(), rope_table_suite()}; }

}  // namespace gatherops::conformance
