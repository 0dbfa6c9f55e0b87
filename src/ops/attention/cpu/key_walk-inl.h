// The order in which the decode kernel reads a tile's K, its V, and then the next tile's K. Memory
// is fastest in address order, and a list of steps tells each one what to prefetch for a later one.

#if defined(GATHEROPS_ATTENTION_CPU_KEY_WALK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_KEY_WALK_INL_H
#undef GATHEROPS_ATTENTION_CPU_KEY_WALK_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_KEY_WALK_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/scratch.h"
#include "ops/attention/cpu/common-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

constexpr Index kDecodeKeys = 64;
constexpr int kStepKeys = 4;

/// kStepKeys keys of one KV head, against a block of its query rows.
struct Step {
  Index offset;      ///< In bytes, from each key's address.
  std::int32_t key;  ///< The place of the first key's address.
  std::int32_t row;
};

/// The steps through a tile's K or V. Those past `end` are only prefetched.
struct Pass {
  const std::byte* const* addresses;
  const Step* begin;
  const Step* end;
  Index lead;  ///< How many steps ahead to prefetch rows.
  /// The keys of the next pass, whose pages should be in the TLB by then.
  const std::byte* const* untouched;
  const std::byte* const* end_untouched;

  template <class T>
  [[nodiscard]] HWY_INLINE const T* row(const Step* step, Index key) const {
    return reinterpret_cast<const T*>(addresses[step->key + key] + step->offset);
  }

  HWY_INLINE void touch_page() {
    if (untouched != end_untouched) prefetch_bytes<Cache::kL2>(*untouched++, 1);
  }
};

class KeyWalk {
 public:
  KeyWalk(const Context& context, const Problem& problem, Index most_blocks)
      : problem_(problem),
        k_(context, problem, problem.k, problem.channels),
        v_(context, problem, problem.v, problem.value_channels),
        steps_(context, 3 * most_blocks * (kDecodeKeys / kStepKeys)) {}

  /// Each of the task's KV heads has `blocks` blocks of `block_rows` rows.
  void start(const Task& task, Index blocks, Index block_rows) {
    task_ = &task;
    blocks_ = blocks;
    block_rows_ = block_rows;
    keys_ = 0;
  }

  /// Keys past the end of `tile` repeat its last one.
  HWY_NOINLINE void open(Range tile) {
    if (round_up(tile.size(), kStepKeys) != keys_) list_steps(round_up(tile.size(), kStepKeys));
    const Range next = intersect(task_->keys, {.begin = tile.end, .end = tile.end + kDecodeKeys});
    locate(k_, tile, 0);
    locate(v_, tile, kDecodeKeys);
    if (next.empty() || k_.copies) {
      std::copy_n(addresses_.begin(), kDecodeKeys, &addresses_[2 * kDecodeKeys]);
    } else {
      locate(k_, next, 2 * kDecodeKeys);
    }
  }

  [[nodiscard]] Pass keys() const { return pass(k_, 0); }
  [[nodiscard]] Pass values() const { return pass(v_, 1); }

 private:
  /// The queries or sums of the heads that take turns must stay in the L1 cache.
  static constexpr Index kTurnFloats = 4096;
  static constexpr Index kBytesAhead = 6144;

  struct Source {
    Source(const Context& context, const Problem& problem, const HeadRows& rows, Index columns)
        : tensor(rows),
          channels(columns),
          bytes(columns * size_of(rows.dtype())),
          copies(!rows.contiguous_columns()),
          head_bytes(copies ? kDecodeKeys * bytes : rows.head_bytes()),
          copied(context, copies ? problem.kv_heads * head_bytes : 0) {}

    const HeadRows& tensor;
    Index channels;
    Index bytes;  ///< Of one row.
    bool copies;  ///< Rows whose channels are strided are copied, a tile at a time.
    Index head_bytes;
    Scratch<std::byte> copied;
  };

  void list_steps(Index keys) {
    keys_ = keys;
    Step* to = steps_.data();
    std::int32_t first_key = 0;
    for (const Source* source : {&k_, &v_, &k_}) {
      const bool keys_adjoin = source->head_bytes > source->tensor.from(0, 0, 0).row_bytes;
      const Index fitting = kTurnFloats / (blocks_ * block_rows_ * source->channels);
      for (const Range heads :
           Parts(task_->kv_heads, keys_adjoin ? 1 : std::max<Index>(fitting, 1))) {
        for (std::int32_t key = 0; key < keys; key += kStepKeys) {
          Index row = (heads.begin - task_->kv_heads.begin) * blocks_ * block_rows_;
          for (Index head = heads.begin; head < heads.end; ++head) {
            for (Index block = 0; block < blocks_; ++block, row += block_rows_)
              *to++ = {(head - task_->kv_heads.begin) * source->head_bytes, first_key + key,
                       static_cast<std::int32_t>(row)};
          }
        }
      }
      first_key += kDecodeKeys;
    }
    count_ = (to - steps_.data()) / 3;
  }

  void locate(const Source& source, Range keys, Index first) {
    const std::byte** const addresses = &addresses_[first];
    locate_keys(problem_, source.tensor, problem_.sequences[task_->sequence], keys, addresses);
    const Index first_head = task_->kv_heads.begin * source.tensor.head_bytes();
    for (Index key = 0; key < keys.size(); ++key) addresses[key] += first_head;
    for (Index key = 0; source.copies && key < keys.size(); ++key) {
      std::byte* const copy = &source.copied[key * source.bytes];
      for (Index head = 0; head < task_->kv_heads.size(); ++head) {
        const Rows from = key_row(source.tensor, addresses[key], head);
        copy_columns(from, {copy + head * source.head_bytes, from.dtype, 0, from.columns, nullptr},
                     0, {0, from.columns});
      }
      addresses[key] = copy;
    }
    std::fill(addresses + keys.size(), addresses + kDecodeKeys, addresses[keys.size() - 1]);
  }

  [[nodiscard]] Pass pass(const Source& source, Index number) const {
    const Index lead = blocks_ * ceil_div(kBytesAhead, kStepKeys * source.bytes);
    const std::byte* const* const next = &addresses_[(number + 1) * kDecodeKeys];
    return {.addresses = addresses_.data(),
            .begin = &steps_[number * count_],
            .end = &steps_[(number + 1) * count_],
            .lead = std::min(lead, count_),
            .untouched = next,
            .end_untouched = next + kDecodeKeys};
  }

  const Problem& problem_;
  Source k_;
  Source v_;
  Scratch<Step> steps_;
  std::array<const std::byte*, 3 * kDecodeKeys> addresses_{};  // At the task's first KV head.
  const Task* task_ = nullptr;
  Index blocks_ = 0;
  Index block_rows_ = 0;
  Index keys_ = 0;   // For which the steps are listed.
  Index count_ = 0;  // Of a pass's steps.
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
