#include "gatherops/deform_attn.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "bindings.h"
#include "tensors.h"

namespace gatherops::python {
namespace {

using IntList = std::optional<std::vector<std::int64_t>>;

/// The five arguments from `first` on. Each level table comes as a tensor or as a flat list.
struct Levels {
  Levels(const Borrower& borrow, const nb::tuple& inputs, std::size_t first)
      : shape_list(nb::cast<IntList>(inputs[first + 2])),
        start_list(nb::cast<IntList>(inputs[first + 3])),
        shapes(shape_list ? TensorView(shape_list->data(), {std::ssize(*shape_list) / 2, 2})
                          : TensorView(borrow("spatial_shapes", inputs[first]))),
        starts(borrow.unless_none("level_start_index", inputs[first + 1])),
        points(nb::cast<IntList>(inputs[first + 4])) {
    if (start_list) starts = TensorView(start_list->data(), {std::ssize(*start_list)});
  }

  IntList shape_list;
  IntList start_list;
  TensorView shapes;
  std::optional<TensorView> starts;
  IntList points;
};

/// The arguments that the forward and backward calls share, in the order of the torch schema.
struct Inputs {
  Inputs(const Borrower& borrow, const nb::tuple& inputs)
      : value(borrow("value", inputs[0])),
        locations(borrow("sampling_locations", inputs[1])),
        weights(borrow("attention_weights", inputs[2])),
        levels(borrow, inputs, 3),
        options{levels.starts, levels.points,
                nb::cast<bool>(inputs[8]) ? SamplingMode::kDiscrete : SamplingMode::kBilinear} {}

  TensorView value;
  TensorView locations;
  TensorView weights;
  Levels levels;
  DeformAttnOptions options;
};

struct FusedInputs {
  FusedInputs(const Borrower& borrow, const nb::tuple& inputs)
      : value(borrow("value", inputs[0])),
        references(borrow("reference_points", inputs[1])),
        offsets(borrow("offsets", inputs[2])),
        logits(borrow("logits", inputs[3])),
        levels(borrow, inputs, 4),
        options{levels.starts, levels.points, nb::cast<double>(inputs[9])} {}

  TensorView value;
  TensorView references;
  TensorView offsets;
  TensorView logits;
  Levels levels;
  FusedDeformAttnOptions options;
};

void forward(const nb::tuple& inputs, nb::handle output) {
  const Borrower borrow("deform_attn");
  const Inputs in(borrow, inputs);
  const MutableTensorView out = borrow("output", output);
  borrow.run([&](const Context& context) {
    deform_attn(context, in.value, in.levels.shapes, in.locations, in.weights, out, in.options);
  });
}

void backward(const nb::tuple& inputs, nb::handle grad_output, const nb::tuple& gradients,
              bool deterministic) {
  const Borrower borrow("deform_attn_backward");
  const Inputs in(borrow, inputs);
  const TensorView incoming = borrow("grad_output", grad_output);
  const DeformAttnGradients wanted{
      .value = borrow.unless_none("gradients.value", gradients[0]),
      .sampling_locations = borrow.unless_none("gradients.sampling_locations", gradients[1]),
      .attention_weights = borrow.unless_none("gradients.attention_weights", gradients[2])};
  borrow.run([&](Context context) {
    context.deterministic = deterministic;
    deform_attn_backward(context, in.value, in.levels.shapes, in.locations, in.weights, incoming,
                         wanted, in.options);
  });
}

void fused_forward(const nb::tuple& inputs, nb::handle output) {
  const Borrower borrow("fused_deform_attn");
  const FusedInputs in(borrow, inputs);
  const MutableTensorView out = borrow("output", output);
  borrow.run([&](const Context& context) {
    fused_deform_attn(context, in.value, in.levels.shapes, in.references, in.offsets, in.logits,
                      out, in.options);
  });
}

void fused_backward(const nb::tuple& inputs, nb::handle grad_output, const nb::tuple& gradients,
                    bool deterministic) {
  const Borrower borrow("fused_deform_attn_backward");
  const FusedInputs in(borrow, inputs);
  const TensorView incoming = borrow("grad_output", grad_output);
  const FusedDeformAttnGradients wanted{
      borrow.unless_none("gradients.value", gradients[0]),
      borrow.unless_none("gradients.reference_points", gradients[1]),
      borrow.unless_none("gradients.offsets", gradients[2]),
      borrow.unless_none("gradients.logits", gradients[3])};
  borrow.run([&](Context context) {
    context.deterministic = deterministic;
    fused_deform_attn_backward(context, in.value, in.levels.shapes, in.references, in.offsets,
                               in.logits, incoming, wanted, in.options);
  });
}

}  // namespace

void bind_deform_attn(nb::module_& module) {
  module.def("deform_attn", forward);
  module.def("deform_attn_backward", backward);
  module.def("fused_deform_attn", fused_forward);
  module.def("fused_deform_attn_backward", fused_backward);
}

}  // namespace gatherops::python
