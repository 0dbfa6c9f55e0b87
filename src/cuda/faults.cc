#include "cuda/faults.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/text.h"
#include "cuda/runtime.h"
#include "gatherops/context.h"
#include "gatherops/error.h"

namespace gatherops {
namespace cuda {
namespace {

constexpr int kRuleBits = 8;

/// Pinning takes whole pages, which have 64 KB on some Arm systems.
struct alignas(1 << 16) FaultPage {
  std::atomic<unsigned> word;
  unsigned* word_on_device;
};

struct Registry {
  std::array<std::atomic<FaultPage*>, 128> pages{};  ///< By device.
  std::mutex mutex;
  std::vector<std::string> ops;
};

/// Never destroyed, as a kernel may outlive the program's end.
Registry& registry() {
  static auto* const only = new Registry();
  return *only;
}

std::string_view text_of(Rule rule) {
  switch (rule) {
    case Rule::kPosition:
      return "positions must lie within the rotary table";
    case Rule::kSlotInCache:
      return "slots must be below the cache's number of slots";
    case Rule::kSlotOnce:
      return "slots must not repeat";
    case Rule::kScale:
      return "k_scale and v_scale must be positive and normal";
    case Rule::kFiniteForInt8:
      return "k and v must be finite for an int8 cache";
    case Rule::kQueryOffsets:
      return "cu_seqlens_q must run from 0 to the tokens of q, and must not decrease";
    case Rule::kKeyOffsets:
      return "cu_seqlens_k must stay within the tokens of k, and must not decrease";
    case Rule::kKeysInMask:
      return "mask must have a column for each of a sequence's keys";
    case Rule::kKvLens:
      return "kv_lens must be from 0 to what the table's pages hold";
    case Rule::kQOffset:
      return "q_offset must be within 2^58 of zero";
    case Rule::kPage:
      return "block_table must name one of the cache's blocks";
    case Rule::kLevels:
      return "spatial_shapes must keep each level within the pixels of value, and without "
             "level_start_index must cover them";
    case Rule::kKernelMap:
      return "kmap must be as it was built";
    case Rule::kSortedSites:
      return "the coordinates that a layer gave must not be edited in ways that torch does not "
             "count";
    case Rule::kLinkedRow:
      return "rows must be -1 or one of the rows";
    case Rule::kSample:
      return "samples must be at least 0 and below batch_size";
    case Rule::kCloudOffsets:
      return "point_offsets and query_offsets must run from 0 to the number of rows, and must not "
             "decrease";
    case Rule::kNone:
      break;
  }
  return {};
}

}  // namespace

Alarm alarm_for(int device, std::string_view op) {
  Registry& all = registry();
  const std::scoped_lock locked(all.mutex);
  std::atomic<FaultPage*>& page = all.pages.at(device);
  if (page == nullptr) {
    const DeviceScope scope(device);
    auto fresh = std::make_unique<FaultPage>();
    fresh->word_on_device = static_cast<unsigned*>(map_host_page(fresh.get(), sizeof(FaultPage)));
    page = fresh.release();
  }
  const auto number = std::ranges::find(all.ops, op) - all.ops.begin();
  if (number == std::ssize(all.ops)) all.ops.emplace_back(op);
  return {page.load()->word_on_device, static_cast<unsigned>(number) << kRuleBits};
}

void throw_recorded_fault(int device) {
  Registry& all = registry();
  FaultPage* const page = all.pages.at(device);
  const unsigned code = page != nullptr && page->word != 0 ? page->word.exchange(0) : 0;
  if (code == 0) return;
  const std::scoped_lock locked(all.mutex);
  throw RecordedFault(concat(all.ops.at(code >> kRuleBits), ": ",
                             text_of(static_cast<Rule>(code % (1U << kRuleBits))),
                             ". An earlier call on cuda:", device, " broke this rule; with ",
                             "GATHEROPS_CHECK=1, that call itself fails and gives the value"));
}

}  // namespace cuda

void synchronize(const Context& context, int device) {
  if (const auto reason = cuda::refusal(device)) {
    throw Error(Error::Kind::kValue,
                concat("synchronize: cannot use cuda:", device, ": ", *reason));
  }
  const cuda::DeviceScope scope(device);
  cuda::copy_and_wait(nullptr, nullptr, 0, context.stream);
  cuda::throw_recorded_fault(device);
}

}  // namespace gatherops
