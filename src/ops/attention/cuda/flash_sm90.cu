// Attention on Hopper, in the manner of FlashAttention-3 (Shah et al., 2024). One block stays on
// each multiprocessor, and takes tiles of rows from a counter. Its producer runs ahead of its
// consumers, into the next tile too. Sequences short enough to be split go to flash_sm80's blocks.

#include <numbers>

#include "ops/attention/cuda/softmax.h"
#include "ops/attention/cuda/sweep.h"

namespace gatherops::attend::hopper::forward {
namespace {

struct Arguments : KernelArguments {
  int* counter;  ///< Of the tiles taken, after each block's first.
  int blocks_launched;
  int tiles;
  float unit;         ///< What a dot product, or its tanh under a softcap, is multiplied by.
  float to_exponent;  ///< The same in base 2.
  float to_tanh;      ///< scale / softcap, or 0 for no softcap.
};

template <class Element, std::size_t kTile>
struct Shape {
  using T = Element;
  static constexpr int kHead = kHopperTiles[kTile].head;
  static constexpr int kRows = kHopperTiles[kTile].rows;
  static constexpr int kKeys = kHopperTiles[kTile].keys;
  static constexpr int kSlots = kHopperTiles[kTile].key_slots;
  static constexpr int kQuerySlots = kHopperTiles[kTile].query_slots;
  static constexpr int kConsumers = kRows / kConsumerRows;
  static constexpr int kThreads = kGroupThreads * (1 + kConsumers);
  static constexpr int kProducerRegisters = kConsumers == 2 ? 56 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 224 : 160;
};

constexpr int kProducerBarrier = 1;
constexpr int kTurnBarrier = 2;  // And one more for each further consumer.

template <class S>
struct Shared {
  using QueryTile = PanelTile<S::kRows, S::kHead>;
  std::array<QueryTile, S::kQuerySlots> q;                  // The results leave through these too.
  std::array<PanelTile<S::kKeys, S::kHead>, S::kSlots> kv;  // K's and V's alternate.
  Ring<S::kQuerySlots> q_ring;
  Ring<S::kSlots> kv_ring;
  // Two laps of them, so that the next can be found before its slot is free.
  std::array<Sweep, std::size_t{2} * S::kQuerySlots> sweeps;
};

/// Skips the tiles that have no rows. Which block takes a tile changes no result.
template <class S>
GATHEROPS_DEVICE void find_next_sweep(const Arguments& a, bool is_first, Sweep& sweep) {
  sweep.steps = 0;
  GATHEROPS_NO_UNROLL
  for (; sweep.steps == 0; is_first = false) {
    const int tile = is_first ? block_index() : a.blocks_launched + take_tickets(a.counter, 1);
    if (tile >= a.tiles) return;
    find_row_sweep<S::kRows, S::kKeys>(a, tile, sweep);
  }
}

template <class S>
GATHEROPS_DEVICE void gather_keys(const Arguments& a, Shared<S>& shared, Sweep& sweep,
                                  Cursor<S::kSlots>& cursor) {
  const int end = sweep.key_end;
  const auto page_of = [&](int key) {
    if (a.page_size == 0 || key >= end) return Index{sweep.sample};
    return a.block_table.index(sweep.sequence, static_cast<unsigned>(key) / a.page_size);
  };
  int key = sweep.key_begin + found_row();
  Index next_page = page_of(key);
  int steps = sweep.steps;
  GATHEROPS_NO_UNROLL
  do {
    const auto wrapped_page = static_cast<std::uint64_t>(next_page);
    const std::uint64_t pages = static_cast<unsigned>(a.blocks);
    const bool is_bad = wrapped_page >= pages;
    if (key < end && is_bad) sweep.broken = Rule::kPage;
    const bool exists = key < end && !is_bad;
    // Unsigned factors spare the products their signs.
    const auto page = static_cast<unsigned>(next_page);
    const auto kv_head = static_cast<unsigned>(sweep.kv_head);
    const unsigned token =
        a.page_size > 0 ? static_cast<unsigned>(key) % a.page_size : sweep.first_key + key;
    key += S::kKeys;
    next_page = page_of(key);  // The copies hide its latency.
    const auto fill = [&](const View<4>& view, int channels) {
      const int slot = cursor.wait_empty(shared.kv_ring);
      gather(shared.kv[slot], exists ? address_in(view, view.offset(page, token, kv_head)) : 0,
             channels);
      shared.kv_ring.publish(slot);
    };
    fill(a.k, a.channels);
    fill(a.v, a.value_channels);
  } while (--steps > 0);
}

template <class S>
GATHEROPS_DEVICE void produce(const Arguments& a, Shared<S>& shared) {
  Cursor<S::kQuerySlots> q_cursor;
  Cursor<S::kSlots> kv_cursor;
  GATHEROPS_NO_UNROLL
  for (bool is_first = true;; is_first = false) {
    Sweep& sweep = shared.sweeps[q_cursor.turn()];
    if (thread_index() == 0) find_next_sweep<S>(a, is_first, sweep);
    sync_warp();
    sync_threads(kProducerBarrier, kGroupThreads);
    const int slot = q_cursor.wait_empty(shared.q_ring);
    if (sweep.steps == 0) {
      shared.q_ring.publish(slot);
      return kv_cursor.drain(shared.kv_ring);
    }
    gather(shared.q[slot], row_address(a, sweep, a.q, found_row()), a.channels);
    if constexpr (S::kRows > 128)
      gather<128>(shared.q[slot], row_address(a, sweep, a.q, 128 + found_row()), a.channels);
    shared.q_ring.publish(slot);
    gather_keys(a, shared, sweep, kv_cursor);
  }
}

/// Consumers start their products in turn, so that one's softmax runs beside another's products.
GATHEROPS_DEVICE void wait_turn(int consumer) {
  sync_threads(kTurnBarrier + consumer, 2 * kGroupThreads);
}

template <class S>
GATHEROPS_DEVICE void pass_turn(int consumer) {
  signal_threads(kTurnBarrier + (consumer + 1 < S::kConsumers ? consumer + 1 : 0),
                 2 * kGroupThreads);
}

/// The softcap multiplies tanh's error, so that must be relative. The hardware's tanh has 11 bits,
/// and one from ex2 alone has an absolute error near 0.
template <int kKeys>
GATHEROPS_DEVICE void take_tanh(float to_tanh, Sums<kKeys>& scores) {
  scores.for_each([&](int i, int j) { scores(i, j) = std::tanh(scores(i, j) * to_tanh); });
}

template <class S>
GATHEROPS_DEVICE void write_results(const Arguments& a, const Work& work,
                                    typename Shared<S>::QueryTile& tile,
                                    const OnlineSoftmax<Sums<S::kKeys>>& softmax,
                                    const Sums<S::kHead>& outputs) {
  // Each quad shares two rows, and a pair of its lanes finishes each.
  const int own = lane_index() % 2;
  const std::array<float, 2> sums{sum_of_quad(softmax.row_sum[0]), sum_of_quad(softmax.row_sum[1])};
  const float row_sum = own == 0 ? sums[0] : sums[1];
  const float row_max = own == 0 ? softmax.row_max[0] : softmax.row_max[1];
  const QueryRow row(a, work, lane_row(own));
  const float factor =
      finish_row(a, work, row, row_max * a.unit, unless_broken(a, work.broken, row_sum),
                 row.exists && lane_index() % 4 < 2);
  const float other = shuffle_xor(factor, 1);
  scatter<typename S::T>(tile, outputs, {own == 0 ? factor : other, own == 0 ? other : factor},
                         row_address(a, work, a.output, warp_row() + lane_index() % 16),
                         a.value_channels);
}

template <class S>
GATHEROPS_DEVICE void consume(const Arguments& a, Shared<S>& shared, int consumer) {
  using T = S::T;
  using Scores = Sums<S::kKeys>;
  Cursor<S::kQuerySlots> q_cursor;
  Cursor<S::kSlots> cursor;
  auto& ring = shared.kv_ring;
  if (consumer == S::kConsumers - 1) pass_turn<S>(consumer);
  GATHEROPS_NO_UNROLL
  for (;;) {
    const Sweep& sweep = shared.sweeps[q_cursor.turn()];
    const int q = q_cursor.wait_full(shared.q_ring);
    int steps = uniform(sweep.steps);
    if (steps == 0) return;
    int first = uniform(sweep.key_begin);
    const Span clear{uniform(sweep.clear.begin), uniform(sweep.clear.end)};
    OnlineSoftmax<Scores> softmax;
    Weights<T, S::kKeys> weights;
    Sums<S::kHead> outputs;
    const auto weigh = [&](Scores& scores, int k) {
      pin(scores);
      ring.release(k);
      if (a.to_tanh != 0) take_tanh(a.to_tanh, scores);
      mask_edges<false>(a, sweep, clear, first, scores);
      first += S::kKeys;
      return softmax.weigh(a.to_exponent, scores);
    };

    {
      Scores scores;
      const int k = cursor.wait_full(ring);
      show_copies_to_products();
      start_scores<T>(scores, shared.q[q], consumer, shared.kv[k]);
      set_zero(outputs);
      finish_products<0>();
      weigh(scores, k);
      weights = to_operand<T>(scores);
    }
    int v = cursor.wait_full(ring);

    // The softmax of a step runs beside the second product of the step before.
    GATHEROPS_NO_UNROLL
    while (--steps > 0) {
      Scores scores;
      const int k = cursor.wait_full(ring);
      show_copies_to_products();
      wait_turn(consumer);
      start_scores<T>(scores, shared.q[q], consumer, shared.kv[k]);
      start_sums(outputs, weights, shared.kv[v]);
      pass_turn<S>(consumer);
      finish_products<1>();
      const std::array<float, 2> rescale = weigh(scores, k);
      pin(scores);
      // Without this wait's branch here, ptxas moves the next line above the softmax.
      const int next_v = cursor.wait_full(ring);
      finish_products<0>();
      pin(outputs);
      pin(weights);
      ring.release(v);
      v = next_v;
      weights = to_operand<T>(scores);
      scale_rows(outputs, rescale);
    }

    show_copies_to_products();
    start_sums(outputs, weights, shared.kv[v]);
    finish_products<0>();
    pin(outputs);
    pin(weights);
    ring.release(v);
    write_results<S>(a, sweep, shared.q[q], softmax, outputs);
    sync_warp();
    shared.q_ring.release(q);
    sync_warp();  // Or ptxas takes the loop for divergent, and descriptors leave uniform registers.
  }
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    hopper_kernel(const __grid_constant__ Arguments a) {
  auto& shared = *reinterpret_cast<Shared<S>*>(tile_memory());
  if (thread_index() == 0) {
    shared.q_ring.init(S::kConsumers);
    shared.kv_ring.init(S::kConsumers);
  }
  sync_block();
  const int group = uniform(thread_index() / kGroupThreads);
  if (group == 0) {
    lower_registers<S::kProducerRegisters>();
    produce(a, shared);
  } else {
    raise_registers<S::kConsumerRegisters>();
    consume(a, shared, group - 1);
  }
}

template <class S>
void launch_shape(const Queue& queue, const Arguments& a) {
  static_assert(sizeof(Shared<S>) <= kHopperSharedBytes);
  queue.launch(hopper_kernel<S>, {a.blocks_launched, S::kThreads, sizeof(Shared<S>)}, a);
}

void launch(Queue& queue, const KernelArguments& common, const Config& config, bool split) {
  if (split) return launch_flash_sm80(queue, common, config, split);
  const Index tile = config["long_tile"];
  const auto tiles = static_cast<int>(block_count(common, kHopperTiles.at(tile).rows, false));
  const bool is_capped = common.softcap > 0;
  const double unit = is_capped ? common.softcap : common.scale;
  const Arguments a{common,
                    queue.zeros<int>(1),
                    std::min(tiles, static_cast<int>(config["blocks"])),
                    tiles,
                    static_cast<float>(unit),
                    static_cast<float>(unit * std::numbers::log2e),
                    is_capped ? static_cast<float>(common.scale / unit) : 0};
  with_half_type(a.q.dtype, [&]<class T>(T) {
    constexpr std::array kLaunchers{&launch_shape<Shape<T, 0>>, &launch_shape<Shape<T, 1>>,
                                    &launch_shape<Shape<T, 2>>};
    static_assert(kLaunchers.size() == kHopperTiles.size());
    kLaunchers.at(tile)(queue, a);
  });
}

}  // namespace
}  // namespace gatherops::attend::hopper::forward

namespace gatherops::attend {

void flash_sm90(Queue& queue, const Call& call, const Config& config) {
  launch_and_combine(queue, call, config, hopper::forward::launch);
}

}  // namespace gatherops::attend
