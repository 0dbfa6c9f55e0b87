#pragma once

#include <optional>
#include <string_view>

#include "bindings.h"
#include "gatherops/context.h"
#include "gatherops/tensor.h"

namespace gatherops::python {

/// Call once, before any Borrower.
void connect_tensors(const nb::module_& torch);

/// Whether every tensor in `inputs`, at any depth, is just its memory: no subclass, no lazy
/// negation, and no need of a gradient if `gradients_matter`.
bool all_plain(const nb::tuple& inputs, bool gradients_matter);

/// Whether two contiguous CPU tensors of one shape and dtype hold the same bytes.
bool same_bytes(nb::handle first, nb::handle second);

/// torch's threads and memory, and its current stream on `gpu`.
Context context_on(std::optional<int> gpu);

/// Views torch tensors without linking torch. A view holds copies of the shape and strides, so it
/// stays sound after the GIL is released.
class Borrower {
 public:
  explicit Borrower(std::string_view op) : op_(op) {}

  MutableTensorView operator()(std::string_view name, nb::handle tensor) const;

  [[nodiscard]] std::optional<MutableTensorView> unless_none(std::string_view name,
                                                             nb::handle tensor) const {
    return tensor.is_none() ? std::nullopt : std::optional((*this)(name, tensor));
  }

  /// Returns `call(context)`, made without the GIL. The context has torch's threads and memory, and
  /// the current stream of the tensors borrowed so far.
  template <class Call>
  auto run(const Call& call) const {  // NOLINT(modernize-use-nodiscard): most calls give nothing.
    const Context for_call = context_on(gpu_);
    const nb::gil_scoped_release unlocked;
    return call(for_call);
  }

 private:
  std::string_view op_;
  mutable std::optional<int> gpu_;
};

}  // namespace gatherops::python
