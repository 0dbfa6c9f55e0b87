// The lookups' calls and choosers.

#include "ops/sparse/lookup/definition.h"

#include "gatherops/lookup.h"
#include "ops/sparse/lookup/cpu/choose.h"
#include "ops/sparse/lookup/cuda/choose.h"

namespace gatherops {
namespace {

sparse::Links links_in(const Frame& frame) {
  return {frame.tensor("rows"), frame.optional_tensor("weights")};
}

/// The front end refuses a number that names none.
sparse::Reduction reduction_in(const Frame& frame) {
  const auto number = static_cast<std::uint64_t>(frame.get<std::int64_t>("reduce"));
  return static_cast<sparse::Reduction>(std::min<std::uint64_t>(number, 255));
}

void run_find(const Context& context, Frame& frame) {
  const TensorView queries = frame.tensor("queries");
  sparse::find(context, frame.tensor("coords"), queries,
               frame.result("rows", {size_at(queries, 0)}));
}

void run_unique(const Context& context, Frame& frame) {
  const auto [first_rows, inverse] = sparse::unique(context, frame.tensor("coords"));
  frame.set_result("first_rows", first_rows);
  frame.set_result("inverse", inverse);
}

void run_sparse_add(const Context& context, Frame& frame) {
  std::optional<sparse::Addend> second;
  if (frame.optional_tensor("other_features") || frame.optional_tensor("other_coords")) {
    second = {frame.tensor("other_features"), frame.tensor("other_coords")};
  }
  const sparse::SparseSum sum =
      sparse::add(context, {frame.tensor("features"), frame.tensor("coords")}, second);
  frame.set_result("sums", sum.features);
  frame.set_result("distinct_coords", sum.coords);
  frame.set_result("inverse", sum.inverse);
}

void run_gather(const Context& context, Frame& frame) {
  const TensorView features = frame.tensor("features");
  const sparse::Links links = links_in(frame);
  sparse::gather(context, features, links,
                 frame.result("output", {size_at(links.rows, 0), size_at(features, 1)}));
}

void run_scatter_rows(const Context& context, Frame& frame) {
  const TensorView values = frame.tensor("values");
  sparse::scatter(context, values, links_in(frame),
                  frame.result("output", {frame.size("num_rows"), size_at(values, 1)}),
                  reduction_in(frame));
}

void run_scatter_backward(const Context& context, Frame& frame) {
  const TensorView incoming = frame.tensor("grad_output");
  const sparse::Links links = links_in(frame);
  const auto& wanted = frame.get<Frame::Integers>("wanted");
  sparse::ScatterGradients gradients;
  if (wanted[0] != 0) {
    gradients.values = frame.result("grad_values", {size_at(links.rows, 0), size_at(incoming, 1)});
  }
  if (wanted[1] != 0) gradients.weights = frame.result("grad_weights", links.rows.shape());
  sparse::scatter_backward(context, frame.optional_tensor("values"), links, incoming, gradients,
                           reduction_in(frame));
}

void run_global_pool(const Context& context, Frame& frame) {
  const TensorView features = frame.tensor("features");
  sparse::global_pool(context, features, frame.tensor("samples"),
                      frame.result("output", {frame.size("batch_size"), size_at(features, 1)}),
                      reduction_in(frame));
}

}  // namespace

std::vector<OpDef> lookup_calls() {
  using namespace param;  // NOLINT(google-build-using-namespace)
  const Parameters links{tensor("rows"), tensor("weights").optional()};
  const Parameter coords = tensor("coords").coordinates();
  const Result inverse{"inverse", DType::kInt64};
  return {
      {"sparse_find", {coords, tensor("queries")}, {{"rows", DType::kInt64}}, run_find, "Find"},
      {.name = "sparse_unique",
       .parameters = {coords},
       .results = {{"first_rows", DType::kInt64}, inverse},
       .run = run_unique,
       .node = "UniqueRows",
       .sizes_depend_on_data = true},
      {.name = "sparse_add",
       .parameters = {tensor("features"), coords, tensor("other_features").optional(),
                      tensor("other_coords").optional()},
       .results = {{"sums"}, {.name = "distinct_coords", .is_coordinates = true}, inverse},
       .run = run_sparse_add,
       .node = "SparseAdd",
       .sizes_depend_on_data = true},
      {"sparse_gather",
       Parameters{tensor("features")} + links,
       {{"output"}},
       run_gather,
       "GatherRows"},
      {"sparse_scatter",
       Parameters{tensor("values")} + links +
           Parameters{integer("num_rows").symbolic(), integer("reduce")},
       {{"output"}},
       run_scatter_rows,
       "ScatterRows"},
      {"sparse_scatter_backward",
       Parameters{tensor("grad_output"), tensor("values").optional()} + links +
           Parameters{integer("reduce"), flags("wanted", 2)},
       {{"grad_values"}, {"grad_weights"}},
       run_scatter_backward},
      {"sparse_global_pool",
       {tensor("features"), tensor("samples"), integer("batch_size").symbolic(), integer("reduce")},
       {{"output"}},
       run_global_pool,
       "GlobalPool"},
  };
}

void lookup_kernels(KernelList& list) {
  list.add("find", sparse::kCpuFind, sparse::kCudaFind);
  list.add("unique", sparse::kCpuUnique, sparse::kCudaUnique);
  list.add("gather", sparse::kCpuGather, sparse::kCudaGather);
  list.add("scatter", sparse::kCpuScatter, sparse::kCudaScatter);
}

}  // namespace gatherops
