// The front end of find, unique and add: checks the arguments, and hands them to a chooser.

#include "core/new_tensor.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "frontend/limits.h"
#include "ops/sparse/lookup/checks.h"
#include "ops/sparse/lookup/cpu/choose.h"
#include "ops/sparse/lookup/cuda/choose.h"

namespace gatherops::sparse {
namespace {

void check_coordinate_rows(Checker& check, const Argument& coords) {
  check.input(coords);
  check.index(coords);
  const Dims& shape = coords.view.shape();
  if (shape.size() != 2 || shape[1] < 1) {
    check.fail(coords.name, " must have shape [N, 1 or more], got ", shape);
  }
  check_row_count(check, coords.name, shape[0]);
}

UniqueResult number_rows(const Checker& check, Dispatcher& dispatcher, const UniqueCall& call) {
  check_row_count(check, "coords", call.coords.rows());
  if (!check.on_gpu()) return dispatcher.run(kCpuUnique, call);
  check_gpu_items(check, "coords", call.coords.rows());
  return dispatcher.run(kCudaUnique, call);
}

}  // namespace

void find(const Context& context, const TensorView& coords, const TensorView& queries,
          const MutableTensorView& rows) {
  Checker check("sparse.find");
  check_coordinate_rows(check, {"coords", coords});
  check_coordinate_rows(check, {"queries", queries});
  check.shape({"queries", queries}, {queries.shape()[0], coords.shape()[1]}, "[M, columns]");
  check.output({"rows", rows});
  check.dtype({"rows", rows}, DType::kInt64);
  check.shape({"rows", rows}, {queries.shape()[0]}, "[M]");
  Dispatcher dispatcher(check, context);
  if (rows.empty()) return;
  const FindCall call{{coords, queries}, rows};
  check.on_gpu() ? dispatcher.run(kCudaFind, call) : dispatcher.run(kCpuFind, call);
}

Distinct unique(const Context& context, const TensorView& coords) {
  Checker check("sparse.unique");
  check_coordinate_rows(check, {"coords", coords});
  Dispatcher dispatcher(check, context);
  return number_rows(check, dispatcher, {.coords = {coords}, .copies_coords = false}).distinct;
}

SparseSum add(const Context& context, const Addend& first, const std::optional<Addend>& second) {
  Checker check("sparse.add");
  const Argument features{"features", first.features};
  const Argument coords{"coords", first.coords};
  check_feature_rows(check, features, "[N, C]");
  check_coordinate_rows(check, coords);
  Stack values{first.features};
  Stack sites{first.coords};
  check.shape(coords, {values.rows(), sites.columns()}, "[N, columns]");
  if (second) {
    const Argument more_features{"other_features", second->features};
    const Argument more_coords{"other_coords", second->coords};
    check_feature_rows(check, more_features, "[M, C]");
    check_coordinate_rows(check, more_coords);
    const Index rows = second->features.shape()[0];
    check.like(more_features, features, {rows, values.columns()}, "[M, C]");
    check.like(more_coords, coords, {rows, sites.columns()}, "[M, columns]");
    values.lower = second->features;
    sites.lower = second->coords;
  }

  Dispatcher dispatcher(check, context);
  const auto [distinct, distinct_coords] =
      number_rows(check, dispatcher, {.coords = sites, .copies_coords = true});
  const DType dtype = first.features.dtype();
  const Dims shape{distinct.first_rows.shape()[0], values.columns()};
  const Tensor sums =
      check.on_gpu() ? dispatcher.queue().result(dtype, shape) : new_tensor(context, dtype, shape);
  if (!sums.empty()) {
    const ScatterCall call{values, {with_unit_axis(distinct.inverse, 1)}, sums, Reduction::kSum};
    check.on_gpu() ? dispatcher.run(kCudaScatter, call) : dispatcher.run(kCpuScatter, call);
  }
  return {sums, distinct_coords, distinct.inverse};
}

}  // namespace gatherops::sparse
