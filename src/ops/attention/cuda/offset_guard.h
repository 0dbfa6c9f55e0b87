#pragma once

// Bad offsets can leave rows that belong to no sequence, which no block would write. So one block
// of a call's last launch checks all the offsets, and fills the results with NaN if one is bad.

#include <array>
#include <optional>

#include "core/views.h"
#include "cuda/for_each.h"
#include "cuda/views.h"
#include "ops/attention/call.h"

namespace gatherops::attend {

using namespace cuda;  // NOLINT(google-build-using-namespace)

class OffsetGuard {
 public:
  static constexpr int kMaxResults = 4;

  OffsetGuard(const Queue& queue, const Call& call,
              const std::array<std::optional<MutableTensorView>, kMaxResults>& results)
      : query_offsets_(call.tables.cu_seqlens_q),
        key_offsets_(call.tables.cu_seqlens_k),
        batch_(call.batch),
        queries_(call.q.shape()[1]),
        keys_(call.k.shape()[1]),
        alarm_(queue.alarm()) {
    for (int i = 0; i < kMaxResults; ++i) {
      const auto& result = results[i];
      if (!result) continue;
      results_[i].view = *result;
      results_[i].sizes.fill(1);
      std::ranges::copy_backward(result->shape(), results_[i].sizes.end());
    }
  }

  /// For a whole block of kPlainThreads.
  GATHEROPS_DEVICE void run() const {
    bool are_queries_bad = query_offsets_.index(0) != 0 || query_offsets_.index(batch_) != queries_;
    bool are_keys_bad =
        key_offsets_.present() && (key_offsets_.index(0) < 0 || key_offsets_.index(batch_) > keys_);
    for (Index b = thread_index(); b < batch_; b += kPlainThreads) {
      are_queries_bad |= query_offsets_.index(b + 1) < query_offsets_.index(b);
      are_keys_bad |= key_offsets_.present() && key_offsets_.index(b + 1) < key_offsets_.index(b);
    }
    if (are_queries_bad) alarm_.raise(Rule::kQueryOffsets);
    if (are_keys_bad) alarm_.raise(Rule::kKeyOffsets);
    if (!any_of_block(are_queries_bad || are_keys_bad)) return;
    GATHEROPS_NO_UNROLL
    for (const Result& result : results_) result.fill_with_nan();
  }

 private:
  struct Result {
    View<4> view;
    std::array<Index, 4> sizes{};

    GATHEROPS_DEVICE void fill_with_nan() const {
      const Index count = sizes[0] * sizes[1] * sizes[2] * sizes[3];
      GATHEROPS_NO_UNROLL
      for (Index i = thread_index(); i < count; i += kPlainThreads) {
        Index offset = 0;
        Index rest = i;
        GATHEROPS_NO_UNROLL
        for (int axis = 3; axis >= 0; rest /= sizes[axis--])
          offset += rest % sizes[axis] * view.strides[axis];
        store_number(view.data, view.dtype, offset, kNaN<float>);
      }
    }
  };

  View<1> query_offsets_;
  View<1> key_offsets_;
  Index batch_;
  Index queries_;
  Index keys_;
  Alarm alarm_;
  std::array<Result, kMaxResults> results_{};
};

}  // namespace gatherops::attend
