#pragma once

// Cases for calls that make their own results, whose sizes depend on the data.

#include <algorithm>
#include <stdexcept>

#include "conformance/operands.h"
#include "core/text.h"
#include "cuda/runtime.h"

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): it misreads std::function.
namespace gatherops::conformance {

/// Runs `make` on the operands so far, to learn the sizes that depend on their values.
template <class Make>
auto rehearse(const Operands& draft, const Make& make) {
  std::vector<GuardedTensor> tensors;
  std::vector<MutableTensorView> views;
  for (const Operand& operand : draft.list) {
    tensors.emplace_back(operand.dtype, operand.shape, Layout::kContiguous);
    if (operand.values) tensors.back().assign(*operand.values);
  }
  views.reserve(tensors.size());
  for (GuardedTensor& tensor : tensors) views.push_back(tensor.view());
  return make(Context{}, views);
}

/// A case that copies the tensors which `make` returns into outputs, for the harness to compare.
template <class Make>
Case case_of_results(Operands& draft, std::string description, const Make& make) {
  const std::size_t first = draft.list.size();
  for (const Tensor& result : rehearse(draft, make)) {
    draft.add(concat("result ", draft.list.size() - first), result.dtype(), result.shape());
    draft.list.back().layout = Layout::kContiguous;
  }
  return {std::move(description), std::move(draft.list), [=](const Context& context, Views views) {
            std::size_t at = first;
            for (const Tensor& result : make(context, views)) {
              const MutableTensorView& to = views[at++];
              if (result.shape() != to.shape()) {
                throw std::runtime_error(concat("got ", result.shape(), " for ", to.shape()));
              }
              const Index bytes = element_count(to.shape()) * size_of(to.dtype());
              if (to.device().type == DeviceType::kCuda) {
                cuda::copy_and_wait(to.data(), result.data(), bytes, context.stream);
                continue;
              }
              std::copy_n(static_cast<const std::byte*>(result.data()), bytes,
                          static_cast<std::byte*>(to.data()));
            }
          }};
}

}  // namespace gatherops::conformance
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)
