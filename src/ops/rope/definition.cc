// Rotary embedding's calls and choosers.

#include "frontend/kernel_list.h"
#include "frontend/op_def.h"
#include "gatherops/rope.h"
#include "ops/rope/cpu/choose.h"
#include "ops/rope/cuda/choose.h"
#include "registry/operators.h"

namespace gatherops {
namespace {

/// `rotate` takes the angles as two tensors, which have these names.
void run_rotation(const Context& context, Frame& frame, decltype(rope)& rotate,
                  std::string_view first, std::string_view second) {
  const auto rotation = [&](std::string_view input, std::string_view output) {
    return Rotation{frame.tensor(input), frame.result(output, frame.tensor(input).shape())};
  };
  rotate(context, rotation("q", "q_out"),
         frame.optional_tensor("k") ? std::optional(rotation("k", "k_out")) : std::nullopt,
         frame.tensor(first), frame.tensor(second),
         {.interleaved = frame.flag("interleaved"),
          .backward = frame.flag("backward"),
          .per_channel = frame.flag("per_channel")});
}

void run_rope(const Context& context, Frame& frame) {
  run_rotation(context, frame, rope, "positions", "table");
}

void run_apply_rope(const Context& context, Frame& frame) {
  run_rotation(context, frame, apply_rope, "cos", "sin");
}

void run_rope_in_place(const Context& context, Frame& frame) {
  const MutableTensorView& q = frame.tensor("q");
  const auto k = frame.optional_tensor("k");
  rope(context, {q, q}, k ? std::optional(Rotation{*k, *k}) : std::nullopt,
       frame.tensor("positions"), frame.tensor("table"),
       {.interleaved = frame.flag("interleaved")});
}

void run_rope_table(const Context& context, Frame& frame) {
  const Dims shape{frame.get<std::int64_t>("max_positions"), frame.get<std::int64_t>("rotary_dim")};
  rope_table(context, frame.result("table", shape),
             {.base = frame.get<double>("base"),
              .inv_freq = frame.optional_tensor("inv_freq"),
              .scale = frame.get<double>("scale")});
}

}  // namespace

std::vector<OpDef> rope_calls() {
  using namespace param;  // NOLINT(google-build-using-namespace)
  const Parameters heads{tensor("q"), tensor("k").optional()};
  const Parameters rows{tensor("positions"), tensor("table")};
  const Parameters settings{flag("interleaved"), flag("backward"), flag("per_channel")};
  return {
      {"rope", heads + rows + settings, {{"q_out"}, {"k_out"}}, run_rope},
      {"apply_rope",
       heads + Parameters{tensor("cos"), tensor("sin")} + settings,
       {{"q_out"}, {"k_out"}},
       run_apply_rope},
      {.name = "rope_",
       .parameters = Parameters{heads[0].written(), heads[1].written()} + rows +
                     Parameters{flag("interleaved")},
       .results = {},
       .run = run_rope_in_place,
       .label = "rope"},
      {"rope_table",
       {tensor("inv_freq").optional(), integer("max_positions").symbolic(),
        integer("rotary_dim").symbolic(), real("base"), real("scale")},
       {{"table", DType::kFloat32}},
       run_rope_table},
  };
}

void rope_kernels(KernelList& list) {
  list.add("rope", rotary::kCpuRope, rotary::kCudaRope);
  list.add("rope_table", rotary::kCpuTable, rotary::kCudaTable);
}

}  // namespace gatherops
