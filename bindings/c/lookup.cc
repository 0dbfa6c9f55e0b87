#include "call.h"

// NOLINTBEGIN(google-build-using-namespace): C has no namespaces.
using namespace gatherops;
using namespace gatherops::c_api;
// NOLINTEND(google-build-using-namespace)

namespace {

sparse::Reduction reduction_of(const Call& call, const gatherops_sparse_scatter_args& args) {
  if (args.reduce < GATHEROPS_SUM || args.reduce > GATHEROPS_MIN)
    call.fail("args.reduce", "must be a gatherops_reduction");
  return static_cast<sparse::Reduction>(args.reduce);
}

}  // namespace

gatherops_status gatherops_sparse_find(const gatherops_context* context,
                                       const gatherops_sparse_find_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    sparse::find(call.context(), GATHEROPS_TENSOR(args.coords), GATHEROPS_TENSOR(args.queries),
                 GATHEROPS_TENSOR(args.rows));
  });
}

gatherops_status gatherops_sparse_unique(const gatherops_context* context,
                                         const gatherops_tensor* coords,
                                         gatherops_results* results) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto [first_rows, inverse] = sparse::unique(call.context(), GATHEROPS_TENSOR(coords));
    hand_over(call, {first_rows, inverse}, results);
  });
}

gatherops_status gatherops_sparse_add(const gatherops_context* context,
                                      const gatherops_sparse_add_args* given,
                                      gatherops_results* results) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    std::optional<sparse::Addend> second;
    if (args.other_features != nullptr || args.other_coords != nullptr) {
      second = {GATHEROPS_TENSOR(args.other_features), GATHEROPS_TENSOR(args.other_coords)};
    }
    const auto [features, coords, inverse] = sparse::add(
        call.context(), {GATHEROPS_TENSOR(args.features), GATHEROPS_TENSOR(args.coords)}, second);
    hand_over(call, {features, coords, inverse}, results);
  });
}

gatherops_status gatherops_sparse_gather(const gatherops_context* context,
                                         const gatherops_sparse_gather_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    sparse::gather(call.context(), GATHEROPS_TENSOR(args.features),
                   {GATHEROPS_TENSOR(args.rows), GATHEROPS_OPTIONAL(args.weights)},
                   GATHEROPS_TENSOR(args.output));
  });
}

gatherops_status gatherops_sparse_scatter(const gatherops_context* context,
                                          const gatherops_sparse_scatter_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    sparse::scatter(call.context(), GATHEROPS_TENSOR(args.values),
                    {GATHEROPS_TENSOR(args.rows), GATHEROPS_OPTIONAL(args.weights)},
                    GATHEROPS_TENSOR(args.output), reduction_of(call, args));
  });
}

gatherops_status gatherops_sparse_global_pool(const gatherops_context* context,
                                              const gatherops_sparse_scatter_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    call.forbid("args.weights", args.weights);
    sparse::global_pool(call.context(), GATHEROPS_TENSOR(args.values), GATHEROPS_TENSOR(args.rows),
                        GATHEROPS_TENSOR(args.output), reduction_of(call, args));
  });
}

gatherops_status gatherops_sparse_scatter_backward(
    const gatherops_context* context, const gatherops_sparse_scatter_args* given,
    const gatherops_sparse_scatter_gradients* given_gradients) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const auto gradients = call.read("gradients", given_gradients);
    sparse::scatter_backward(
        call.context(), GATHEROPS_OPTIONAL(args.values),
        {GATHEROPS_TENSOR(args.rows), GATHEROPS_OPTIONAL(args.weights)},
        GATHEROPS_TENSOR(gradients.output),
        {GATHEROPS_OPTIONAL(gradients.values), GATHEROPS_OPTIONAL(gradients.weights)},
        reduction_of(call, args));
  });
}
