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

/// The arguments that the forward and backward calls share, in the order of the torch schema. Each
/// level table comes as a tensor or as a flat list.
struct Inputs {
  Inputs(const Borrower& borrow, const nb::tuple& inputs)
      : shape_list(nb::cast<IntList>(inputs[5])),
        start_list(nb::cast<IntList>(inputs[6])),
        value(borrow("value", inputs[0])),
        locations(borrow("sampling_locations", inputs[1])),
        weights(borrow("attention_weights", inputs[2])),
        shapes(shape_list ? TensorView(shape_list->data(), {std::ssize(*shape_list) / 2, 2})
                          : TensorView(borrow("spatial_shapes", inputs[3]))),
        options{
            .level_start_index = borrow.unless_none("level_start_index", inputs[4]),
            .points_per_level = nb::cast<IntList>(inputs[7]),
            .mode = nb::cast<bool>(inputs[8]) ? SamplingMode::kDiscrete : SamplingMode::kBilinear} {
    if (start_list) {
      options.level_start_index = TensorView(start_list->data(), {std::ssize(*start_list)});
    }
  }

  IntList shape_list;
  IntList start_list;
  TensorView value;
  TensorView locations;
  TensorView weights;
  TensorView shapes;
  DeformAttnOptions options;
};

void forward(const nb::tuple& inputs, nb::handle output) {
  const Borrower borrow("deform_attn");
  const Inputs in(borrow, inputs);
  const MutableTensorView out = borrow("output", output);
  borrow.run([&](const Context& context) {
    deform_attn(context, in.value, in.shapes, in.locations, in.weights, out, in.options);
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
    deform_attn_backward(context, in.value, in.shapes, in.locations, in.weights, incoming, wanted,
                         in.options);
  });
}

}  // namespace

void bind_deform_attn(nb::module_& module) {
  module.def("deform_attn", forward);
  module.def("deform_attn_backward", backward);
}

}  // namespace gatherops::python
