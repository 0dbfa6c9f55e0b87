#include "gatherops/rope.h"

#include <optional>

#include "bindings.h"
#include "tensors.h"

namespace gatherops::python {
namespace {

/// In place when `output` is the same object.
Rotation rotation_of(const Borrower& borrow, std::string_view name, nb::handle input,
                     nb::handle output) {
  const MutableTensorView view = borrow(name, input);
  return {view, output.is(input) ? view : borrow(name, output)};
}

/// `first` and `second` are the positions and the table, or with kGathered the cosines and sines.
template <bool kGathered>
void rotate(nb::handle q, nb::handle k, nb::handle q_out, nb::handle k_out, nb::handle first,
            nb::handle second, bool interleaved, bool backward, bool per_channel) {
  const Borrower borrow(kGathered ? "apply_rope" : "rope");
  const Rotation queries = rotation_of(borrow, "q", q, q_out);
  const auto keys = k.is_none() ? std::nullopt : std::optional(rotation_of(borrow, "k", k, k_out));
  const TensorView first_view = borrow(kGathered ? "cos" : "positions", first);
  const TensorView second_view = borrow(kGathered ? "sin" : "table", second);
  borrow.run([&](const Context& context) {
    (kGathered ? apply_rope : rope)(
        context, queries, keys, first_view, second_view,
        {.interleaved = interleaved, .backward = backward, .per_channel = per_channel});
  });
}

void fill_table(nb::handle table, double base, nb::handle inv_freq, double scale) {
  const Borrower borrow("rope_table");
  const MutableTensorView view = borrow("table", table);
  const RopeTableOptions options{
      .base = base, .inv_freq = borrow.unless_none("inv_freq", inv_freq), .scale = scale};
  borrow.run([&](const Context& context) { rope_table(context, view, options); });
}

}  // namespace

void bind_rope(nb::module_& module) {
  const auto any = nb::arg();
  const auto optional = nb::arg().none();
  module.def("rope", rotate<false>, any, optional, any, optional, any, any, any, any, any);
  module.def("apply_rope", rotate<true>, any, optional, any, optional, any, any, any, any, any);
  module.def("rope_table", fill_table, any, any, optional, any);
}

}  // namespace gatherops::python
