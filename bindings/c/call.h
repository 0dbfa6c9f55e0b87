#pragma once

// What every function of the C API does: reads the caller's structs, and turns exceptions into a
// status.

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gatherops/c_api.h"
#include "gatherops/gatherops.h"

// NOLINTBEGIN(readability-identifier-naming): c_api.h declares them.
struct gatherops_thread_pool {
  gatherops::ThreadPool pool;
};

struct gatherops_kernel_map {
  gatherops::sparse::KernelMap map;
};
// NOLINTEND(readability-identifier-naming)

namespace gatherops::c_api {

class Call final : Executor {
 public:
  Call(std::string_view function, const gatherops_context* context);

  [[nodiscard]] const Context& context() const { return context_; }

  [[noreturn]] void fail(std::string_view name, std::string_view rule) const;

  template <class T>
  T& required(std::string_view name, T* pointer) const {
    if (pointer == nullptr) fail(name, "must not be null");
    return *pointer;
  }

  void forbid(std::string_view name, const void* pointer) const {
    if (pointer != nullptr) fail(name, "must be null in this call");
  }

  /// A copy of a struct from any release. The fields that an older one lacks are zero.
  template <class Struct>
  Struct read(std::string_view name, const Struct* given) const {
    Struct known{};
    std::memcpy(&known, given, checked_size(name, given, sizeof(Struct)));
    return known;
  }

  /// Fills in as much as the caller's struct has room for.
  template <class Struct>
  void write(std::string_view name, Struct values, Struct* to) const {
    values.struct_size = required(name, to).struct_size;
    std::memcpy(to, &values, checked_size(name, to, sizeof(Struct)));
  }

  [[nodiscard]] MutableTensorView tensor(std::string_view name,
                                         const gatherops_tensor* given) const;
  [[nodiscard]] std::optional<MutableTensorView> optional(std::string_view name,
                                                          const gatherops_tensor* given) const;
  [[nodiscard]] std::optional<std::vector<std::int64_t>> list(std::string_view name,
                                                              gatherops_ints given) const;
  [[nodiscard]] Dims dims(std::string_view name, gatherops_ints given,
                          const Dims& fallback = {}) const;

 private:
  /// The bytes that both sides know.
  std::size_t checked_size(std::string_view name, const void* given, std::size_t known) const;

  [[nodiscard]] int num_threads() const override { return static_cast<int>(given_.num_threads); }
  void run(int count, Job job, void* state) override {
    given_.run_jobs(given_.user, count, job, state);
  }

  std::string_view function_;
  gatherops_context given_{};
  Context context_;
};

template <class T>
std::optional<T> value_at(const T* pointer) {
  return pointer != nullptr ? std::optional(*pointer) : std::nullopt;
}

/// A contiguous result as the caller sees it.
gatherops_tensor described(const TensorView& view);

/// Gives the caller at most three results.
void hand_over(const Call& call, std::vector<Tensor> tensors, gatherops_results* results);

/// Call it while an exception is being handled.
gatherops_status record_failure() noexcept;

template <class Body>
gatherops_status guarded(std::string_view function, const gatherops_context* context,
                         const Body& body) noexcept {
  try {
    const Call call(function, context);
    body(call);
    return GATHEROPS_OK;
  } catch (...) {
    return record_failure();
  }
}

}  // namespace gatherops::c_api

// A field of `args` or `gradients`, by the name that an error gives.
#define GATHEROPS_TENSOR(field) call.tensor(#field, field)
#define GATHEROPS_OPTIONAL(field) call.optional(#field, field)
