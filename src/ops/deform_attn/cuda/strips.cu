// The backward pass of a decoder, which has few points, in one launch. Some blocks gather the
// points' gradients. Each of the others reads all of a level's points, keeps those that touch its
// strip of pixels, and sums them. Neither half alone fills the card.

#include "ops/deform_attn/cuda/choose.h"
#include "ops/deform_attn/cuda/records.h"
#include "ops/deform_attn/cuda/rows.h"

namespace gatherops::deform {
namespace dense {
namespace {

struct StripArguments {
  RowArguments rows;
  StripPlan plan;
  const Located* located;
  Divisor samples;
  int strips;  ///< Of one head of one sample.
  int strip_blocks;
};

/// Most pixels get nothing, and the time goes into writing them. A group of lanes takes a pixel,
/// whose points are those of two pairs of neighbouring cells.
template <class T, int kChannels>
GATHEROPS_DEVICE void sum_strip(const StripArguments& args, int block) {
  constexpr unsigned kLanes = kChannels / kPack<T>;
  constexpr int kAtOnce = 2;
  const Problem& p = args.rows.p;
  const int head = args.rows.heads.take_remainder(block);
  const int sample = args.samples.take_remainder(block);
  const int strip = args.strips - 1 - block;  // The last levels are the densest, so they go first.
  int index = 0;
  while (strip >= args.plan[index + 1].first_strip) ++index;
  const StripedLevel& plan = args.plan[index];
  const Level& level = p.levels[index];
  const int top = (strip - plan.first_strip) * plan.strip_rows;
  const int rows = std::min(plan.strip_rows, level.height - top);
  const int pitch = level.width + 1;
  const int level_points = p.queries * plan.points.value();
  auto* const sorted = reinterpret_cast<Record*>(shared_memory());
  const BlockSort sort(sorted + level_points, (rows + 1) * pitch);
  sort.clear();

  const auto points = read_chunk(p, p.fused(), args.located, sample, head, index, plan.points, 0);
  std::array<int, kChunkItems> places;
  GATHEROPS_UNROLL
  for (int i = 0; i < kChunkItems; ++i) {
    const Spot& spot = points[i].spot;
    const int row = spot.row - top;
    const bool touches = spot.inside && static_cast<unsigned>(row) <= static_cast<unsigned>(rows);
    places[i] = touches ? row * pitch + spot.column : -1;
  }
  sync_block();
  sort.place<kStripBits>(places, level_points);
  GATHEROPS_UNROLL
  for (int i = 0; i < kChunkItems; ++i) {
    if (places[i] >= 0) sorted[places[i]] = points[i].record(p.heads, 0);
  }
  sync_block();

  const int channel = head * kChannels + thread_index() % kLanes * kPack<T>;
  const T* const incoming = pinned(row_at<kChannels>(static_cast<const T*>(p.grad_output) + channel,
                                                     sample * p.queries * p.heads));
  T* const to =
      row_at<kChannels>(static_cast<T*>(p.grad_value) + channel,
                        (sample * p.pixels + level.first_pixel + top * level.width) * p.heads);
  GATHEROPS_NO_UNROLL
  for (int pixel = thread_index() / kLanes; pixel < rows * level.width;
       pixel += kSortThreads / kLanes) {
    int row = pixel;
    plan.width.take_remainder(row);
    const int cell = pixel + row;  // The one above and to the left.
    const int upper = sort.start(cell);
    const int uppers = sort.start(cell + 2) - upper;
    const int lower = sort.start(cell + pitch);
    const int count = uppers + sort.start(cell + pitch + 2) - lower;
    Values<T> sums{};
    GATHEROPS_NO_UNROLL
    for (int first = 0; first < count; first += kAtOnce) {
      std::array<Words, kAtOnce> packs{};
      std::array<float, kAtOnce> shares;
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const bool present = j == 0 || first + j < count;
        const bool above = first + j < uppers;
        const int at = first + j + (above ? upper : lower - uppers);
        const Record point = present ? sorted[at] : Record{};
        const bool left = at < sort.start(cell + 1 + (above ? 0 : pitch));
        const T* const from = row_at<kChannels>(incoming, point.row());
        if (present) packs[j] = load_constant16(from);
        shares[j] = point.weight * (above ? point.below : 1 - point.below) *
                    (left ? point.right : 1 - point.right);
      }
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const Values<T> gradients = unpack<T>(packs[j]);
        GATHEROPS_UNROLL
        for (int e = 0; e < kPack<T>; ++e) sums[e] += shares[j] * gradients[e];
      }
    }
    store_narrowed<T, kPack<T>>(row_at<kChannels>(to, pixel * p.heads), sums.data());
  }
}

/// With room for a third block, rows of 64 bytes or more spill.
template <class R>
__global__ void __launch_bounds__(kSortThreads, sizeof(typename R::T) * R::kChannels == 32 ? 3 : 2)
    strips_kernel(const __grid_constant__ StripArguments args) {
  if (block_index() < args.strip_blocks) {
    sum_strip<typename R::T, R::kChannels>(args, block_index());
  } else {
    walk_rows<R, true>(args.rows, block_index() - args.strip_blocks);
  }
}

Index strip_bytes(const Problem& p, const StripPlan& plan) {
  Index most = 0;
  for (int index = 0; index < p.level_count; ++index) {
    const Index points = Index{p.queries} * p.points_of(index);
    const Index cells = Index{plan[index].strip_rows + 1} * (p.levels[index].width + 1);
    most = std::max<Index>(most, points * sizeof(Record) + BlockSort::bytes(cells));
  }
  return most;
}

void run_strips(Queue& queue, const BackwardCall& call, const Config& config) {
  const Problem p = problem_of(call);
  static_assert(kSmallBlock == kSortThreads);
  // A fused call takes two launches, as the strips need its softmax.
  const Located* const located =
      p.fused() ? gather_point_gradients(queue, call, config, true) : nullptr;
  const bool gathers = !p.fused() && (p.grad_locations != nullptr || p.grad_weights != nullptr);
  const StripPlan plan = plan_strips(p);
  const int strips = plan[p.level_count].first_strip;
  with_teams<false>(p, [&]<class R>(R teams) {
    const StripArguments args{RowArguments(teams, p, config, true),
                              plan,
                              located,
                              p.batch,
                              strips,
                              p.batch * p.heads * strips};
    const Grid rows = args.rows.grid();
    queue.launch(strips_kernel<R>,
                 {args.strip_blocks + (gathers ? rows.blocks : 0), kSortThreads,
                  std::max(rows.shared_bytes, strip_bytes(p, plan))},
                 args);
  });
}

}  // namespace
}  // namespace dense

void deform_backward_strips(cuda::Queue& queue, const BackwardCall& call, const Config& config) {
  dense::run_strips(queue, call, config);
}

}  // namespace gatherops::deform
