// The backward pass on tensor cores. In one kernel a warp owns 16 rows and sweeps the keys; in the
// other it owns 16 keys and sweeps the rows, with its scores transposed. Either way the scores'
// gradients go from one product to the next in registers, while the next tile arrives.

#include <numbers>

#include "core/dtype.h"
#include "cuda/register_tile.h"
#include "ops/attention/cuda/backward.h"

namespace gatherops::attend::flash_backward {
namespace {

constexpr int kThreads = 128;
constexpr int kOwned = kThreads / kWarp * 16;

/// What a block notes about each row of a tile.
struct RowNotes {
  RowState<float> state;
  PlainState plain;
  int key_begin;  ///< The keys that it sees.
  int key_end;
};

template <class T, int kHead, int kRowCount, int kKeyCount, int kRowStages, int kKeyStages>
struct Tiles {
  static constexpr int kRows = kRowCount;
  static constexpr int kKeys = kKeyCount;
  using RowTile = SharedTile<T, kRows, kHead>;
  using KeyTile = SharedTile<T, kKeys, kHead>;

  /// Starts to copy the rows from the work's `first_row` on.
  GATHEROPS_DEVICE void start_rows(const BackwardArguments& a, int first_row, int stage) {
    constexpr int kPacks = kHead / 8;
    const int channel = thread_index() % kPacks * 8;
    GATHEROPS_NO_UNROLL
    for (int i = thread_index() / kPacks; i < kRows; i += kThreads / kPacks) {
      const QueryRow row(a, work, first_row + i);
      const auto copy = [&](RowTile& to, const View<4>& from, bool valid) {
        start_copy(to.pack_at(i, channel / 8),
                   from.at<T>(work.sample, row.token, row.head, valid ? channel : 0), valid);
      };
      copy(q[stage], a.q, channel < a.channels);
      copy(incoming[stage], a.grad_output, channel < a.value_channels);
    }
    if (thread_index() >= kRows) return;
    const QueryRow row(a, work, first_row + thread_index());
    const RowState<float> state = state_of<float>(a, work, row);
    notes[stage][thread_index()] = {
        .state = state,
        .plain = plain_state(state, 1 / static_cast<float>(a.scale)),
        .key_begin = std::max(work.key_begin, row.query + work.first_seen),
        .key_end = row.exists ? std::min(work.key_end, row.query + work.end_seen) : 0};
  }

  GATHEROPS_DEVICE void start_keys(const BackwardArguments& a, int first_key, int stage) {
    KeyTile::template for_each_pack<kThreads>([&](int i, int pack) {
      const int key = first_key + i;
      const bool exists = key >= work.key_begin && key < work.key_end;
      const auto copy = [&](KeyTile& to, const View<4>& from, bool valid) {
        const Index at =
            from.offset(work.sample, work.first_key + key, work.kv_head) + Index{8} * pack;
        start_copy(to.pack_at(i, pack), static_cast<const T*>(from.data) + (valid ? at : 0), valid);
      };
      copy(k[stage], a.k, exists && 8 * pack < a.channels);
      copy(v[stage], a.v, exists && 8 * pack < a.value_channels);
    });
  }

  std::array<RowTile, kRowStages> q;
  std::array<RowTile, kRowStages> incoming;
  std::array<KeyTile, kKeyStages> k;
  std::array<KeyTile, kKeyStages> v;
  std::array<std::array<RowNotes, kRows>, kRowStages> notes;
  KeyWork work;
};

/// The swept side of a tile. Wide heads leave registers for only half as much.
constexpr int swept_for(int head) { return head > 64 ? 32 : 64; }

template <class T, int kHead>
using RowOwner = Tiles<T, kHead, kOwned, swept_for(kHead), 1, 2>;
template <class T, int kHead>
using KeyOwner = Tiles<T, kHead, swept_for(kHead), kOwned, 2, 1>;

/// Turns a warp's q · k into weights, and its dO · v into the scores' gradients. Element (i, j) is
/// (row, key), or with kTransposed (key, row).
template <bool kTransposed, class Scores>
GATHEROPS_DEVICE void weigh(const BackwardArguments& a, const Work& work, const RowNotes* notes,
                            int first_row, int first_key, Scores& scores, Scores& gradients) {
  const auto own = [](int i) { return warp_index() * 16 + Scores::row_of(i); };
  if (a.plain_scores) {
    const float to_exponent = static_cast<float>(a.scale) * std::numbers::log2e_v<float>;
    const auto notes_of = [&](int i, int j) -> const RowNotes& {
      return notes[kTransposed ? Scores::column_of(j) : own(i)];
    };
    bool has_far = false;
    for (int row = lane_index(); row < (kTransposed ? 4 * Scores::kLaneColumns : kOwned);
         row += kWarp)
      has_far |= notes[row].plain.far_dot != 0;
    if (ballot(has_far) != 0) {
      Scores::for_each([&](int i, int j) {
        scores(i, j) = less_far(scores(i, j), notes_of(i, j).plain.far_dot);
      });
    }
    const auto sweep = [&](const auto& factor_of) {
      Scores::for_each([&](int i, int j) {
        const RowNotes& row = notes_of(i, j);
        const int key = first_key + (kTransposed ? own(i) : Scores::column_of(j));
        const bool seen = key >= row.key_begin && key < row.key_end;
        const float weight =
            seen ? fast_exp2(scores(i, j) * to_exponent - row.plain.exponent_origin) : 0;
        const float factor = factor_of(row, key);
        scores(i, j) = weight * factor;
        gradients(i, j) = weight * (gradients(i, j) * factor - row.plain.delta);
      });
    };
    if (!a.dropout.active())
      return sweep([](const RowNotes& /*row*/, int /*key*/) { return 1.0F; });
    const auto keep_scale = static_cast<float>(a.dropout.keep_scale);
    return sweep([&](const RowNotes& row, int key) {
      return a.dropout.keeps(row.state.seed, key) ? keep_scale : 0.0F;
    });
  }
  // An index that varies would move the tiles to local memory, so they are rotated past it.
  constexpr int kLast = Scores::kLaneColumns - 1;
  GATHEROPS_UNROLL
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    GATHEROPS_NO_UNROLL
    for (int j = 0; j <= kLast; ++j) {
      const int row = kTransposed ? Scores::column_of(j) : own(i);
      const int key = first_key + (kTransposed ? own(i) : Scores::column_of(j));
      const auto result = score_gradient(a, work, QueryRow(a, work, first_row + row), key,
                                         notes[row].state, scores(i, 0), gradients(i, 0));
      GATHEROPS_UNROLL
      for (int n = 0; n < kLast; ++n) {
        scores(i, n) = scores(i, n + 1);
        gradients(i, n) = gradients(i, n + 1);
      }
      scores(i, kLast) = result.weight;
      gradients(i, kLast) = result.grad_score;
    }
  }
}

/// Writes this lane's part of row i.
template <class T, class Sums>
GATHEROPS_DEVICE void write_row(const Sums& sums, int i, float scale, int channels, T* row) {
  auto* const to = reinterpret_cast<std::uint32_t*>(row);
  GATHEROPS_UNROLL
  for (int j = 0; j < Sums::kLaneColumns; j += 2) {
    if (Sums::column_step(j) < channels)
      to[2 * j + lane_index() % 4] = narrow_pair<T>(sums(i, j) * scale, sums(i, j + 1) * scale);
  }
}

template <class T, int kHead>
__global__ void __launch_bounds__(kThreads, 1)
    flash_rows_kernel(const __grid_constant__ BackwardArguments a) {
  using Shared = RowOwner<T, kHead>;
  auto& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (thread_index() == 0) shared.work = {find_work<kOwned>(a, block_index(), false), 0, 0};
  sync_block();
  const Work& work = shared.work;
  if (work.rows == 0) return;

  const int begin = work.key_begin / Shared::kKeys * Shared::kKeys;
  shared.start_rows(a, 0, 0);
  shared.start_keys(a, begin, 0);
  close_copy_group();
  RegisterTile<float, 16, kHead> grad_q{};
  GATHEROPS_NO_UNROLL
  for (int first = begin, stage = 0; first < work.key_end; first += Shared::kKeys, stage ^= 1) {
    finish_copies<0>();
    sync_block();
    if (first + Shared::kKeys < work.key_end)
      shared.start_keys(a, first + Shared::kKeys, stage ^ 1);
    close_copy_group();

    RegisterTile<float, 16, Shared::kKeys> scores{};
    RegisterTile<float, 16, Shared::kKeys> gradients{};
    add_product_transposed(scores, shared.q[0], warp_index() * 16, shared.k[stage]);
    add_product_transposed(gradients, shared.incoming[0], warp_index() * 16, shared.v[stage]);
    weigh<false>(a, work, shared.notes[0].data(), 0, first, scores, gradients);
    add_product(grad_q, to_operand<T>(gradients), shared.k[stage]);
  }
  finish_copies<0>();
  const float scale = unless_broken(a, work.broken, static_cast<float>(a.scale));
  GATHEROPS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const QueryRow row(a, work, warp_index() * 16 + grad_q.row_of(i));
    if (row.exists)
      write_row(grad_q, i, scale, a.channels, a.grad_q.at<T>(work.sample, row.token, row.head));
  }
}

template <class T, int kHead>
__global__ void __launch_bounds__(kThreads, 1)
    flash_keys_kernel(const __grid_constant__ BackwardArguments a) {
  using Shared = KeyOwner<T, kHead>;
  auto& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (thread_index() == 0) shared.work = find_key_work<kOwned>(a, block_index());
  sync_block();
  const KeyWork& work = shared.work;
  if (work.key_begin == work.key_end) return;

  if (work.row_begin < work.row_end) {
    shared.start_keys(a, work.key_begin, 0);
    shared.start_rows(a, work.row_begin, 0);
  }
  close_copy_group();
  RegisterTile<float, 16, kHead> grad_k{};
  RegisterTile<float, 16, kHead> grad_v{};
  GATHEROPS_NO_UNROLL
  for (int first = work.row_begin, stage = 0; first < work.row_end;
       first += Shared::kRows, stage ^= 1) {
    finish_copies<0>();
    sync_block();
    if (first + Shared::kRows < work.row_end)
      shared.start_rows(a, first + Shared::kRows, stage ^ 1);
    close_copy_group();

    RegisterTile<float, 16, Shared::kRows> scores{};
    RegisterTile<float, 16, Shared::kRows> gradients{};
    add_product_transposed(scores, shared.k[0], warp_index() * 16, shared.q[stage]);
    add_product_transposed(gradients, shared.v[0], warp_index() * 16, shared.incoming[stage]);
    weigh<true>(a, work, shared.notes[stage].data(), first, work.key_begin, scores, gradients);
    add_product(grad_v, to_operand<T>(scores), shared.incoming[stage]);
    add_product(grad_k, to_operand<T>(gradients), shared.q[stage]);
  }
  GATHEROPS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int key = work.key_begin + warp_index() * 16 + grad_k.row_of(i);
    if (key >= work.key_end) continue;
    const auto row_in = [&](const View<4>& to) {
      return to.at<T>(work.sample, work.first_key + key, work.kv_head);
    };
    if (a.grad_k.present())
      write_row(grad_k, i, static_cast<float>(a.scale), a.channels, row_in(a.grad_k));
    if (a.grad_v.present()) write_row(grad_v, i, 1.0F, a.value_channels, row_in(a.grad_v));
  }
}

template <class T, int kHead>
void launch(const Queue& queue, const BackwardArguments& a) {
  // Every card with tensor cores has this much.
  static_assert(std::max(sizeof(RowOwner<T, kHead>), sizeof(KeyOwner<T, kHead>)) <= 99 << 10);
  if (a.grad_q.present()) {
    queue.launch(flash_rows_kernel<T, kHead>,
                 {block_count(a, kOwned, false), kThreads, sizeof(RowOwner<T, kHead>)}, a);
  }
  if (a.grad_k.present() || a.grad_v.present()) {
    queue.launch(flash_keys_kernel<T, kHead>,
                 {key_block_count<kOwned>(a), kThreads, sizeof(KeyOwner<T, kHead>)}, a);
  }
}

}  // namespace
}  // namespace gatherops::attend::flash_backward

namespace gatherops::attend {

void flash_backward_sm80(Queue& queue, const BackwardCall& call, const Config& config) {
  using flash_backward::launch;
  const BackwardArguments a = start_backward(queue, call, true);
  if (a.batch == 0) return;
  with_half_type(a.q.dtype, [&]<class T>(T) {
    if (config["head"] == kBackwardHeads[0]) return launch<T, kBackwardHeads[0]>(queue, a);
    if (config["head"] == kBackwardHeads[1]) return launch<T, kBackwardHeads[1]>(queue, a);
    launch<T, kBackwardHeads[2]>(queue, a);
  });
  finish_backward(queue, call);
}

}  // namespace gatherops::attend
