#pragma once

#include <cstddef>
#include <cstdint>

#include "core/scratch.h"

namespace gatherops::attend {

/// Prefetches a list of spans, a few cache lines a step. Memory is fastest when it is asked in
/// address order and at an even pace, so kernels step this from their inner loops.
class SpanPrefetcher {
 public:
  struct Span {
    std::uintptr_t begin;
    std::uintptr_t end;
  };

  /// Small, so that a kernel can keep a copy in registers.
  class Cursor {
   public:
    template <int kLines>
    [[gnu::always_inline]] void step() {
      for (int i = 0; i < kLines; ++i, line_ += kLine) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(line_), /*rw=*/0, /*locality=*/3);
      }
      if (line_ >= span_->end) [[unlikely]] {
        span_ += done() ? 0 : 1;
        line_ = span_->begin;
      }
    }

    [[nodiscard]] bool done() const { return span_->end == 0; }

   private:
    friend SpanPrefetcher;
    const Span* span_ = nullptr;
    std::uintptr_t line_ = 0;
  };

  SpanPrefetcher(const Context& context, Index most_spans) : spans_(context, most_spans + 1) {}

  void clear() { count_ = 0; }

  void add(const std::byte* start, Index bytes) {
    const auto begin = reinterpret_cast<std::uintptr_t>(start);
    if (count_ > 0 && spans_[count_ - 1].end == begin) {
      spans_[count_ - 1].end += bytes;
    } else {
      spans_[count_++] = {.begin = begin / kLine * kLine, .end = begin + bytes};
    }
  }

  [[nodiscard]] Cursor start() {
    // Past the end a cursor idles on an address that is in cache.
    spans_[count_] = {.begin = reinterpret_cast<std::uintptr_t>(this), .end = 0};
    Cursor cursor;
    cursor.span_ = spans_.data();
    cursor.line_ = spans_[0].begin;
    return cursor;
  }

 private:
  static constexpr std::uintptr_t kLine = 64;

  Scratch<Span> spans_;
  Index count_ = 0;
};

}  // namespace gatherops::attend
