// The backward pass on Hopper. A block owns 128 rows and sums their dq, or 128 keys and sums their
// dk and dv. One loop serves both:
//
//                  own x, y    swept u, w    p = softmax(x u')    ds = p (y w' - delta)
//   rows' block    q, dO       k, v          dq += ds u
//   keys' block    k, v        q, dO         dk += ds u           dv += p w

#include <numbers>

#include "ops/attention/cuda/backward.h"
#include "ops/attention/cuda/sweep.h"

namespace gatherops::attend::hopper::backward {
namespace {

constexpr int kConsumers = 2;
constexpr int kOwned = kConsumers * kConsumerRows;
constexpr int kThreads = kGroupThreads * (1 + kConsumers);

struct Arguments : BackwardArguments {
  int key_blocks;  ///< They are the longer kind, so they come first.
  float to_exponent;
  float inverse_scale;
};

template <class Element, int kHeadSize, bool kKeys>
struct Side {
  using T = Element;
  static constexpr int kHead = kHeadSize;
  static constexpr bool kOwnsKeys = kKeys;
  /// The gradients and two sets of scores take at most 192 registers.
  static constexpr int kStep = kOwnsKeys && kHead == 128 ? 64 : 128;
  static constexpr int kSlots = kStep * kHead == 128 * 128 ? 5 : 8;
};

/// The PlainStates of a step's rows, or of a block's own.
struct alignas(16) RowNotes {
  std::array<float, kOwned> exponent_origin;
  std::array<float, kOwned> delta;
  std::array<float, kOwned> far_dot;
  std::array<std::uint8_t, kGroupWarps> warp_has_far;

  [[nodiscard]] GATHEROPS_DEVICE bool has_far() const { return bits_as<int>(warp_has_far) != 0; }
};

template <class S>
struct Shared {
  PanelTile<kOwned, S::kHead> x;  // The results leave through these two.
  PanelTile<kOwned, S::kHead> y;
  std::array<PanelTile<S::kStep, S::kHead>, S::kSlots> swept;  // u's and w's alternate.
  // In a keys' block each u brings its own; otherwise the first brings the block's.
  std::array<RowNotes, S::kOwnsKeys ? S::kSlots / 2 : 1> notes;
  Ring<S::kSlots> ring;
  Sweep sweep;
};

GATHEROPS_DEVICE RowAddress key_address(const Work& work, const View<4>& view, int key) {
  if (key >= work.key_end) return 0;
  return address_in(view, view.offset(work.sample, work.first_key + key, work.kv_head));
}

/// Of the block's own row or key `i`.
template <class S>
GATHEROPS_DEVICE RowAddress own_address(const Arguments& a, const Work& work, const View<4>& view,
                                        int i) {
  return S::kOwnsKeys ? key_address(work, view, work.key_begin + i) : row_address(a, work, view, i);
}

/// Under a causal mask all keys' blocks share the last rows, so they start there and share L2.
template <class S>
GATHEROPS_DEVICE int first_of_step(const Sweep& sweep, int step) {
  return sweep.reads.begin + (S::kOwnsKeys ? sweep.steps - 1 - step : step) * S::kStep;
}

GATHEROPS_DEVICE void write_notes(const PlainState& state, RowNotes& notes) {
  notes.exponent_origin[found_row()] = state.exponent_origin;
  notes.delta[found_row()] = state.delta;
  notes.far_dot[found_row()] = state.far_dot;
  const bool has_far = ballot(state.far_dot != 0) != 0;
  if (lane_index() == 0) notes.warp_has_far[warp_index()] = has_far ? 1 : 0;
}

template <class S>
GATHEROPS_DEVICE void produce(const Arguments& a, Shared<S>& shared) {
  constexpr bool kOwnsKeys = S::kOwnsKeys;
  const Sweep& sweep = shared.sweep;
  const auto state_at = [&](const QueryRow& row) {
    return plain_state(state_of<float>(a, sweep, row), a.inverse_scale);
  };
  // The first slot's barrier waits for these too.
  gather(shared.x, own_address<S>(a, sweep, kOwnsKeys ? a.k : a.q, found_row()), a.channels);
  gather(shared.y, own_address<S>(a, sweep, kOwnsKeys ? a.v : a.grad_output, found_row()),
         a.value_channels);
  if (!kOwnsKeys) write_notes(state_at(QueryRow(a, sweep, found_row())), shared.notes[0]);

  Cursor<S::kSlots> cursor;
  GATHEROPS_NO_UNROLL
  for (int step = 0; step < sweep.steps; ++step) {
    const int other = first_of_step<S>(sweep, step) + found_row();
    const bool exists = other < sweep.reads.end && found_row() < S::kStep;
    const QueryRow row(a, sweep, kOwnsKeys ? other : 0);
    const PlainState state = kOwnsKeys && exists ? state_at(row) : PlainState{};
    const auto fill = [&](const View<4>& view, int channels) {
      const int slot = cursor.wait_empty(shared.ring);
      const Index offset = kOwnsKeys
                               ? view.offset(sweep.sample, row.token, row.head)
                               : view.offset(sweep.sample, sweep.first_key + other, sweep.kv_head);
      gather(shared.swept[slot], exists ? address_in(view, offset) : 0, channels);
      return slot;
    };
    const int u = fill(kOwnsKeys ? a.q : a.k, a.channels);
    if constexpr (kOwnsKeys) write_notes(state, shared.notes[u / 2]);
    shared.ring.publish(u);
    shared.ring.publish(fill(kOwnsKeys ? a.grad_output : a.v, a.value_channels));
  }
  cursor.drain(shared.ring);
}

template <class S>
GATHEROPS_DEVICE void write_gradients(const Arguments& a, Shared<S>& shared,
                                      const Sums<S::kHead>& dx, const Sums<S::kHead>& dy) {
  const auto write = [&](auto& tile, const Sums<S::kHead>& sums, float factor, const View<4>& to,
                         int channels) {
    if (!to.present()) return;
    scatter<typename S::T>(tile, sums, {factor, factor},
                           own_address<S>(a, shared.sweep, to, warp_row() + lane_index() % 16),
                           channels);
  };
  const float scale = unless_broken(a, shared.sweep.broken, static_cast<float>(a.scale));
  write(shared.x, dx, scale, S::kOwnsKeys ? a.grad_k : a.grad_q, a.channels);
  if (S::kOwnsKeys) write(shared.y, dy, 1, a.grad_v, a.value_channels);
}

template <class S>
GATHEROPS_DEVICE void consume(const Arguments& a, Shared<S>& shared, int consumer) {
  using T = S::T;
  using Scores = Sums<S::kStep>;
  constexpr bool kOwnsKeys = S::kOwnsKeys;
  const Sweep& sweep = shared.sweep;
  const int steps = uniform(sweep.steps);
  const Span clear{uniform(sweep.clear.begin), uniform(sweep.clear.end)};
  int first = uniform(first_of_step<S>(sweep, 0));
  Sums<S::kHead> dx;
  Sums<S::kHead> dy;
  set_zero(dx);
  set_zero(dy);
  Cursor<S::kSlots> cursor;
  int next_u = cursor.wait_full(shared.ring);

  GATHEROPS_NO_UNROLL
  for (int step = 0; step < steps; ++step, first += kOwnsKeys ? -S::kStep : S::kStep) {
    const int u = next_u;
    const int w = cursor.wait_full(shared.ring);
    const RowNotes& notes = shared.notes[kOwnsKeys ? u / 2 : 0];
    const auto row_of = [](int i, int j) { return kOwnsKeys ? Scores::column_of(j) : lane_row(i); };
    Scores p;
    Scores ds;
    show_copies_to_products();
    start_scores<T>(p, shared.x, consumer, shared.swept[u]);
    start_scores<T>(ds, shared.y, consumer, shared.swept[w]);

    finish_products<1>();
    pin(p);
    if (uniform(notes.has_far()) != 0)
      p.for_each([&](int i, int j) { p(i, j) = less_far(p(i, j), notes.far_dot[row_of(i, j)]); });
    mask_edges<kOwnsKeys>(a, sweep, clear, first, p);
    p.for_each([&](int i, int j) {
      p(i, j) = fast_exp2(std::fma(p(i, j), a.to_exponent, -notes.exponent_origin[row_of(i, j)]));
    });
    pin(p);
    // Without this wait's branch here, ptxas moves the next line above the exponentials.
    if (step + 1 < steps) next_u = cursor.wait_full(shared.ring);
    finish_products<0>();
    pin(ds);
    if (!kOwnsKeys) shared.ring.release(w);

    ds.for_each([&](int i, int j) { ds(i, j) = p(i, j) * (ds(i, j) - notes.delta[row_of(i, j)]); });
    Weights<T, S::kStep> narrow_ds = to_operand<T>(ds);
    Weights<T, S::kStep> narrow_p = to_operand<T>(p);
    if (kOwnsKeys) pin(narrow_p);
    start_sums(dx, narrow_ds, shared.swept[u]);
    if (kOwnsKeys) start_sums(dy, narrow_p, shared.swept[w]);
    finish_products<0>();
    pin(dx);
    pin(narrow_ds);
    if (kOwnsKeys) {
      pin(dy);
      pin(narrow_p);
      shared.ring.release(w);
    }
    shared.ring.release(u);
    sync_warp();  // Or ptxas takes the loop for divergent, and descriptors leave uniform registers.
  }
  write_gradients(a, shared, dx, dy);
}

template <class S>
GATHEROPS_DEVICE Shared<S>& shared_of() {
  static_assert(sizeof(Shared<S>) <= kHopperSharedBytes);
  return *reinterpret_cast<Shared<S>*>(tile_memory());
}

template <int kStep>
GATHEROPS_DEVICE void find_key_sweep(const Arguments& a, int tile, Sweep& sweep) {
  const KeyWork work = find_key_work<kOwned>(a, tile);
  static_cast<Work&>(sweep) = work;
  sweep.steps = 0;
  if (work.key_begin < work.key_end)
    plan_steps<true, kOwned, kStep>(a, {work.row_begin, work.row_end}, sweep);
}

/// Returns whether the block has a tile.
template <class S>
GATHEROPS_DEVICE bool prepare(const Arguments& a) {
  Shared<S>& shared = shared_of<S>();
  if (thread_index() == 0) {
    if constexpr (S::kOwnsKeys) {
      find_key_sweep<S::kStep>(a, block_index(), shared.sweep);
    } else {
      find_row_sweep<kOwned, S::kStep>(a, block_index() - a.key_blocks, shared.sweep);
    }
  }
  if (thread_index() == kWarp) shared.ring.init(kConsumers);
  sync_block();
  return uniform(shared.sweep.steps) > 0;
}

template <class T, int kHead>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_backward_kernel(const __grid_constant__ Arguments a) {
  using Keys = Side<T, kHead, true>;
  using Rows = Side<T, kHead, false>;
  const bool owns_keys = block_index() < a.key_blocks;
  if (!(owns_keys ? prepare<Keys>(a) : prepare<Rows>(a))) return;
  const int group = uniform(thread_index() / kGroupThreads);
  if (group == 0) {
    lower_registers<40>();
    owns_keys ? produce(a, shared_of<Keys>()) : produce(a, shared_of<Rows>());
  } else {
    raise_registers<232>();
    owns_keys ? consume(a, shared_of<Keys>(), group - 1) : consume(a, shared_of<Rows>(), group - 1);
  }
}

template <class T, int kHead>
void launch(const Queue& queue, const BackwardArguments& common) {
  const bool has_keys = common.grad_k.present() || common.grad_v.present();
  const Index key_blocks = has_keys ? key_block_count<kOwned>(common) : 0;
  const Index row_blocks = common.grad_q.present() ? block_count(common, kOwned, false) : 0;
  const Arguments a{common, static_cast<int>(key_blocks),
                    static_cast<float>(common.scale * std::numbers::log2e),
                    static_cast<float>(1 / common.scale)};
  constexpr Index kBytes =
      std::max(sizeof(Shared<Side<T, kHead, true>>), sizeof(Shared<Side<T, kHead, false>>));
  queue.launch(hopper_backward_kernel<T, kHead>, {key_blocks + row_blocks, kThreads, kBytes}, a);
}

}  // namespace
}  // namespace gatherops::attend::hopper::backward

namespace gatherops::attend {

void flash_backward_sm90(Queue& queue, const BackwardCall& call, const Config& config) {
  using hopper::backward::launch;
  const BackwardArguments a = start_backward(queue, call, true);
  if (a.batch == 0) return;
  with_half_type(a.q.dtype, [&]<class T>(T) {
    config["head"] == 64 ? launch<T, 64>(queue, a) : launch<T, 128>(queue, a);
  });
  finish_backward(queue, call);
}

}  // namespace gatherops::attend
