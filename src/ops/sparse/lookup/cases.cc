#include <cmath>

#include "conformance/results.h"
#include "gatherops/lookup.h"

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): it misreads std::function.
namespace gatherops::conformance {
namespace {

Index lookup_rows(Random& random) { return random.integer(0, random.pick({3, 60, 60, 60, 400})); }

/// Often repeated, and at times as far apart as int32 allows.
void add_sites(Operands& draft, const char* name, Index rows, Index columns, DType dtype) {
  std::vector<double> coords(rows * columns);
  for (double& value : coords) {
    value = draft.random.chance(0.02) ? draft.random.pick({-0x1p31, 0x1p31 - 1})
                                      : static_cast<double>(draft.random.integer(-1, 1));
  }
  draft.add(name, dtype, {rows, columns}, coords);
}

Case coordinates_case(int index) {
  Operands draft(index);
  Random& random = draft.random;
  const Index rows = lookup_rows(random);
  const Index others = lookup_rows(random);
  const Index columns = random.pick({1, 3, 4, 8});
  const DType dtype = random.pick({DType::kInt32, DType::kInt64});
  const std::string call = std::array{"find", "unique", "add"}[index % 3];
  std::string description = concat("case ", index, " (", call, " of ", rows, " rows)");
  add_sites(draft, "coords", rows, columns, dtype);
  add_sites(draft, "others", others, columns, call == "find" ? DType::kInt32 : dtype);
  if (call == "find") {
    draft.add("rows", DType::kInt64, {others});
    return {std::move(description), std::move(draft.list), [](const Context& context, Views views) {
              sparse::find(context, views[0], views[1], views[2]);
            }};
  }
  if (call == "unique") {
    return case_of_results(draft, std::move(description), [](const Context& context, Views views) {
      const auto [first_rows, inverse] = sparse::unique(context, views[0]);
      return std::vector{first_rows, inverse};
    });
  }
  const Index channels = random.pick({0, 3, 16, 21});
  draft.add_random("features", draft.dtype, {rows, channels});
  draft.add_random("other_features", draft.dtype, {others, channels});
  const bool has_second = random.chance(0.8);
  return case_of_results(draft, std::move(description), [=](const Context& context, Views views) {
    const auto [features, coords, inverse] =
        sparse::add(context, {views[2], views[0]},
                    has_second ? std::optional(sparse::Addend{views[3], views[1]}) : std::nullopt);
    return std::vector{features, coords, inverse};
  });
}

/// Coarse enough to tie, and for products to be exact.
void add_coarse(Operands& draft, const char* name, DType dtype, const Dims& shape, bool with_nan) {
  std::vector<double> numbers = draft.random.reals(shape, -1, 1);
  for (double& number : numbers) {
    number = with_nan && draft.random.chance(0.01) ? kNaN : std::round(number * 8) / 8;
  }
  draft.add(name, dtype, shape, numbers);
}

Case linked_rows_case(int index) {
  Operands draft(index);
  Random& random = draft.random;
  const std::string call = std::array{"gather", "scatter", "backward", "global_pool"}[index % 4];
  const bool is_pool = call == "global_pool";
  const Index count = lookup_rows(random);
  const Index targets = random.pick({1, 2, 9, 9, 40, 40, 40});
  const Index channels = random.pick({1, 3, 16, 16, 21, 32});
  const Dims entries = is_pool || random.chance(0.4)
                           ? Dims{count}
                           : Dims{count, count < 12 ? random.pick({0, 140}) : 3};
  const auto reduce = static_cast<sparse::Reduction>(random.integer(0, 3));
  const bool is_weighted = random.chance(0.6);
  const bool with_nan = random.chance(0.2);
  std::vector<Index> rows(element_count(entries));
  for (Index& row : rows)
    row = random.chance(0.3) ? 0 : random.integer(is_pool ? 0 : -1, targets - 1);
  draft.add_indices("rows", entries, rows);
  const DType weight_dtype = random.pick({draft.dtype, DType::kFloat32});
  add_coarse(draft, "weights", weight_dtype, entries, with_nan);
  add_coarse(draft, "values", draft.dtype, {count, channels}, with_nan);
  add_coarse(draft, "features", draft.dtype, {targets, channels}, with_nan);
  const bool wants_weights = call == "backward" && is_weighted && random.chance(0.7);
  const bool wants_output = !wants_weights || random.chance(0.7);
  const bool is_by_entry = call == "gather" || call == "backward";
  if (wants_output) draft.add("output", draft.dtype, {is_by_entry ? count : targets, channels});
  if (wants_weights) draft.add("the weights' gradient", weight_dtype, entries);
  return {concat("case ", index, " (", call, " ", static_cast<int>(reduce), ", ", draft.dtype,
                 ", rows ", entries, ", ", channels, " channels)"),
          std::move(draft.list), [=](const Context& context, Views views) {
            sparse::Links links{views[0]};
            if (is_weighted) links.weights = views[1];
            if (is_pool) return sparse::global_pool(context, views[2], views[0], views[4], reduce);
            if (call == "gather") return sparse::gather(context, views[3], links, views[4]);
            if (call == "scatter")
              return sparse::scatter(context, views[2], links, views[4], reduce);
            sparse::ScatterGradients gradients;
            if (wants_output) gradients.values = views[4];
            if (wants_weights) gradients.weights = views.back();
            sparse::scatter_backward(context, views[2], links, views[3], gradients, reduce);
          }};
}

}  // namespace

std::vector<Suite> lookup_suites() {
  return {{"coordinate_lookups", 36, coordinates_case}, {"linked_rows", 120, linked_rows_case}};
}

}  // namespace gatherops::conformance
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)
