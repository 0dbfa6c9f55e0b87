#include "call.h"

namespace gatherops::c_api {
namespace {

struct Rotations {
  Rotations(const Call& call, const gatherops_rope_args& args)
      : q(GATHEROPS_TENSOR(args.q),
          GATHEROPS_OPTIONAL(args.q_out).value_or(GATHEROPS_TENSOR(args.q))),
        options{args.interleaved != 0, args.backward != 0, args.per_channel != 0} {
    if (args.k == nullptr) {
      call.forbid("args.k_out", args.k_out);
    } else {
      k.emplace(GATHEROPS_TENSOR(args.k),
                GATHEROPS_OPTIONAL(args.k_out).value_or(GATHEROPS_TENSOR(args.k)));
    }
  }

  Rotation q;
  std::optional<Rotation> k;
  RopeOptions options;
};

}  // namespace
}  // namespace gatherops::c_api

// NOLINTBEGIN(google-build-using-namespace): C has no namespaces.
using namespace gatherops;
using namespace gatherops::c_api;
// NOLINTEND(google-build-using-namespace)

gatherops_status gatherops_rope_table(const gatherops_context* context,
                                      const gatherops_rope_table_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const RopeTableOptions defaults;
    rope_table(call.context(), GATHEROPS_TENSOR(args.table),
               {value_at(args.base).value_or(defaults.base), GATHEROPS_OPTIONAL(args.inv_freq),
                value_at(args.scale).value_or(defaults.scale)});
  });
}

gatherops_status gatherops_rope(const gatherops_context* context,
                                const gatherops_rope_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    call.forbid("args.cos", args.cos);
    call.forbid("args.sin", args.sin);
    const Rotations both(call, args);
    rope(call.context(), both.q, both.k, GATHEROPS_TENSOR(args.positions),
         GATHEROPS_TENSOR(args.table), both.options);
  });
}

gatherops_status gatherops_apply_rope(const gatherops_context* context,
                                      const gatherops_rope_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    call.forbid("args.positions", args.positions);
    call.forbid("args.table", args.table);
    const Rotations both(call, args);
    apply_rope(call.context(), both.q, both.k, GATHEROPS_TENSOR(args.cos),
               GATHEROPS_TENSOR(args.sin), both.options);
  });
}
