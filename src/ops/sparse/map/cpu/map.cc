// Pairs by merging. Both sides are sorted, and a tap is a constant step between keys, so one sweep
// finds a tap's pairs, in order. The same sweep serves a whole line of taps along the last axis,
// whose keys are consecutive.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "core/config.h"
#include "core/new_tensor.h"
#include "core/parallel.h"
#include "core/views.h"
#include "ops/sparse/map/cpu/sites.h"

namespace gatherops::sparse {
namespace {

constexpr Index kChunk = 1024;
constexpr Index kWordBits = 64;
/// With more candidates than this for each seeker, bisecting beats sweeping past them all.
constexpr Index kMostSwept = 32;

/// Which way a tap leads from the sites that seek to the candidates.
enum class Towards : std::uint8_t { kFine, kCoarse };

/// Finds each seeker's partner through each tap, in time and scratch that go with seekers x taps. A
/// task is one line of taps for a chunk of seekers. A first round marks and counts the hits, and a
/// second writes them in their places.
///
/// Taps are numbered here by ascending step. Towards the coarse side, that is the kernel backwards.
class Matcher {
 public:
  Matcher(const Context& context, const MapProblem& problem, const Sites& seekers,
          const Sites& candidates, Towards towards, const Tensor* offsets = nullptr)
      : context_(context),
        problem_(problem),
        seekers_(seekers),
        candidates_(candidates),
        offsets_(offsets),
        backwards_(towards == Towards::kCoarse),
        taps_(element_count(problem.kernel_size)),
        line_(last_axis().dilation == 1 ? last_axis().kernel : 1),
        // Without repeats, the opposite tap of a submanifold map has the same pairs, swapped.
        mirrored_(problem.submanifold && seekers.count == candidates.count),
        searched_taps_(mirrored_ ? taps_ / 2 + 1 : taps_),
        chunk_(std::clamp<Index>(seekers.count, 1, task_size(kChunk))),
        chunk_words_(ceil_div(chunk_, kWordBits)),
        chunks_(ceil_div(seekers.count, chunk_)),
        lines_(ceil_div(searched_taps_, line_)),
        starts_(context, taps_ * chunks_ + 1),
        found_(context, chunks_ * lines_ * chunk_),
        hits_(context, chunks_ * searched_taps_ * chunk_words_) {}

  /// Returns the tap starts, and the pairs' positions among the seekers and the candidates.
  std::array<Tensor, 3> run() {
    for_each_task([&](Range taps, Index chunk, Row* found) {
      search(keys_of(chunk), step_of(taps.begin), found);
      for (Index tap = taps.begin; tap < taps.end; ++tap) mark(tap, chunk, found);
    });
    Index total = 0;
    for (Index i = 0; i < taps_ * chunks_; ++i) total += std::exchange(starts_[i], total);
    starts_[taps_ * chunks_] = total;

    std::array tensors{new_tensor(context_, DType::kInt64, {taps_ + 1}),
                       new_tensor(context_, DType::kInt32, {total}),
                       new_tensor(context_, DType::kInt32, {total})};
    for (Index tap = 0; tap <= taps_; ++tap)
      data_of<Index>(tensors[0])[tap] = starts_[tap * chunks_];
    for_each_task([&](Range taps, Index chunk, Row* found) {
      for (Index tap = taps.end - 1; tap >= taps.begin; --tap) {
        write(tap, chunk, found, data_of<Row>(tensors[1]), data_of<Row>(tensors[2]));
      }
    });
    return tensors;
  }

 private:
  [[nodiscard]] const Axis& last_axis() const { return problem_.axes[problem_.columns - 1]; }
  [[nodiscard]] Index& start(Index tap, Index chunk) const {
    return starts_[(backwards_ ? opposite(tap) : tap) * chunks_ + chunk];
  }
  [[nodiscard]] Index opposite(Index tap) const { return taps_ - 1 - tap; }
  [[nodiscard]] bool is_centre(Index tap) const {
    return problem_.submanifold && tap == opposite(tap);
  }
  [[nodiscard]] std::span<const Key> keys_of(Index chunk) const {
    return seekers_.list().subspan(chunk * chunk_, nth_range(chunk, chunk_, seekers_.count).size());
  }

  [[nodiscard]] Key step_of(Index tap) const {
    Key step = 0;
    if (offsets_ != nullptr) {
      for (int column = 1; column < problem_.columns; ++column)
        step += problem_.layout.step(
            column, coordinate_at(*offsets_, backwards_ ? opposite(tap) : tap, column - 1));
      return backwards_ ? -step : step;
    }
    for (int column = problem_.columns - 1; column > 0; --column) {
      const Axis& axis = problem_.axes[column];
      // Submanifold outputs carry the keys of their windows' centres.
      const Index first = problem_.submanifold ? -axis.padding : backwards_ ? -axis.reach() : 0;
      step += problem_.layout.step(column, first + tap % axis.kernel * axis.dilation);
      tap /= axis.kernel;
    }
    return step;
  }

  [[nodiscard]] std::uint64_t* hits_of(Index tap, Index chunk) const {
    return &hits_[(chunk * searched_taps_ + tap) * chunk_words_];
  }

  /// Calls `body(taps, chunk, found)`, where found[i] is a place among the candidates for the
  /// chunk's site i. Marking a hit moves it on to the next tap's, and writing one moves it back.
  template <class Body>
  void for_each_task(const Body& body) const {
    const int threads = useful_threads(context_, 8.0 * static_cast<double>(seekers_.count * taps_));
    parallel_for(context_, threads, chunks_ * lines_, [&](int, Index task) {
      body(nth_range(task % lines_, line_, searched_taps_), task / lines_, &found_[task * chunk_]);
    });
  }

  /// Finds the first candidate at or past each key plus `step`.
  /// Each step of a sweep waits for the last one's loads, so several sweeps go side by side.
  void search(std::span<const Key> keys, Key step, Row* found) const {
    constexpr Index kSweeps = 4;
    const Key* const sites = candidates_.keys.data();
    const auto first_at = [&](Key key) -> Index {
      return std::ranges::lower_bound(candidates_.list(), key + step) - candidates_.list().begin();
    };
    if (candidates_.count > kMostSwept * seekers_.count) {
      for (const Key key : keys) *found++ = static_cast<Row>(first_at(key));
      return;
    }
    const auto advance = [&](Index at, Index i) {
      const Key wanted = keys[i] + step;
      Index passed = 0;
      do {
        passed = 0;
        for (Index j = 0; j < Sites::kSentinels; ++j) passed += Index{sites[at + j] < wanted};
        at += passed;
      } while (passed == Sites::kSentinels);
      found[i] = static_cast<Row>(at);
      return at;
    };
    const Index length = std::ssize(keys) / kSweeps;
    std::array<Index, kSweeps> at{};
    for (Index sweep = 0; sweep < kSweeps; ++sweep) at[sweep] = first_at(keys[sweep * length]);
    for (Index i = 0; i < length; ++i) {
      for (Index sweep = 0; sweep < kSweeps; ++sweep) {
        at[sweep] = advance(at[sweep], sweep * length + i);
      }
    }
    for (Index i = kSweeps * length; i < std::ssize(keys); ++i) at.back() = advance(at.back(), i);
  }

  void mark(Index tap, Index chunk, Row* found) const {
    const std::span<const Key> keys = keys_of(chunk);
    const Key* const sites = candidates_.keys.data();
    const Key step = step_of(tap);
    Index hits = 0;
    for (Index word = 0; word < chunk_words_; ++word) {
      const Range range = nth_range(word, kWordBits, std::ssize(keys));
      std::uint64_t bits = 0;
      for (Index i = range.end - 1; i >= range.begin; --i) {
        const std::uint32_t hit{sites[found[i]] == keys[i] + step};
        found[i] += static_cast<Row>(hit);
        bits = 2 * bits + hit;
      }
      hits_of(tap, chunk)[word] = bits;
      hits += std::popcount(bits);
    }
    start(tap, chunk) = hits;
    if (mirrored_) start(opposite(tap), chunk) = hits;
  }

  void write(Index tap, Index chunk, Row* found, Row* all_seekers, Row* all_candidates) const {
    const Row* const seeker_positions = &seekers_.positions[chunk * chunk_];
    const Row* const candidate_positions = candidates_.positions.data();
    Row* const seekers = all_seekers + start(tap, chunk);
    Row* const candidates = all_candidates + start(tap, chunk);
    Index hits = 0;
    for (Index word = 0; word < chunk_words_; ++word) {
      for (std::uint64_t bits = hits_of(tap, chunk)[word]; bits != 0; bits &= bits - 1) {
        const Index i = word * kWordBits + std::countr_zero(bits);
        seekers[hits] = seeker_positions[i];
        candidates[hits++] = candidate_positions[--found[i]];
      }
    }
    if (is_centre(tap)) {
      std::copy_n(seekers, hits, candidates);
    } else if (mirrored_) {
      std::copy_n(seekers, hits, all_candidates + start(opposite(tap), chunk));
      std::copy_n(candidates, hits, all_seekers + start(opposite(tap), chunk));
    }
  }

  const Context& context_;
  const MapProblem& problem_;
  const Sites& seekers_;
  const Sites& candidates_;
  const Tensor* offsets_;  // Null for a window.
  bool backwards_;
  Index taps_;
  Index line_;
  bool mirrored_;
  Index searched_taps_;
  Index chunk_;
  Index chunk_words_;
  Index chunks_;
  Index lines_;
  Scratch<Index> starts_;  // [taps, chunks], and the total.
  Scratch<Row> found_;
  Scratch<std::uint64_t> hits_;
};

/// Gives each tap before the centre the pairs of the opposite one, turned around.
FoundPairs mirror_later_taps(const Context& context, const FoundPairs& found) {
  const Index taps = found.tap_starts.shape()[0] - 1;
  const auto* const starts = data_of<const Index>(found.tap_starts);
  const Index total = 2 * starts[taps] - starts[taps / 2] - starts[taps / 2 + 1];
  const FoundPairs mirrored{new_tensor(context, DType::kInt64, {taps + 1}), found.in_order,
                            new_tensor(context, DType::kInt32, {total}),
                            new_tensor(context, DType::kInt32, {total})};
  auto* const new_starts = data_of<Index>(mirrored.tap_starts);
  new_starts[0] = 0;
  for (Index tap = 0; tap < taps; ++tap) {
    const Index from = std::max(tap, taps - 1 - tap);
    const Index count = starts[from + 1] - starts[from];
    const auto copy = [&](const Tensor& source, const Tensor& target) {
      std::copy_n(data_of<Row>(source) + starts[from], count,
                  data_of<Row>(target) + new_starts[tap]);
    };
    copy(found.in_positions, from == tap ? mirrored.in_positions : mirrored.out_positions);
    copy(found.out_positions, from == tap ? mirrored.out_positions : mirrored.in_positions);
    new_starts[tap + 1] = new_starts[tap] + count;
  }
  return mirrored;
}

}  // namespace

FoundPairs map_merge(const Context& context, const MapProblem& problem, const Config& /*config*/) {
  const Tensor order = new_tensor(context, DType::kInt32, {problem.rows()});
  const Sites rows =
      sorted_sites(context, problem, problem.coords, problem.transposed, data_of<Row>(order));
  const std::optional<Sites> unique = without_repeats(context, rows);
  const Sites& inputs = unique ? *unique : rows;
  const bool has_kept_repeats = unique && problem.keep_repeats;
  if (problem.submanifold) {
    const auto [starts, outs, ins] = Matcher(context, problem, rows, inputs, Towards::kFine).run();
    const FoundPairs found{starts, order, ins, outs};
    return has_kept_repeats ? mirror_later_taps(context, found) : found;
  }
  const Sites outputs = reached_outputs(context, problem, inputs);
  const auto [coords, out_order] = output_rows(context, problem, outputs);
  // The side with fewer sites seeks: there may be as many outputs as rows times taps.
  if (has_kept_repeats || inputs.count < outputs.count) {
    const Towards towards = problem.transposed ? Towards::kFine : Towards::kCoarse;
    const Sites& seekers = has_kept_repeats ? rows : inputs;
    const auto [starts, ins, outs] = Matcher(context, problem, seekers, outputs, towards).run();
    return {starts, order, ins, outs, coords, out_order};
  }
  const Towards towards = problem.transposed ? Towards::kCoarse : Towards::kFine;
  const auto [starts, outs, ins] = Matcher(context, problem, outputs, inputs, towards).run();
  return {starts, order, ins, outs, coords, out_order};
}

FoundPairs map_onto_merge(const Context& context, const OntoProblem& problem,
                          const Config& /*config*/) {
  const Tensor in_order = new_tensor(context, DType::kInt32, {problem.rows()});
  const Tensor out_order = new_tensor(context, DType::kInt32, {problem.out_coords.shape()[0]});
  const Sites inputs =
      sorted_sites(context, problem, problem.coords, problem.transposed, data_of<Row>(in_order));
  const bool has_same_keys =
      problem.is_onto_itself() && std::ranges::all_of(problem.axes, [](const Axis& axis) {
        return axis.stride == 1 && axis.padding == 0;
      });
  std::optional<Sites> outputs;
  if (has_same_keys) {
    std::copy_n(data_of<Row>(in_order), problem.rows(), data_of<Row>(out_order));
  } else {
    outputs = sorted_sites(context, problem, problem.out_coords, !problem.transposed,
                           data_of<Row>(out_order));
  }
  const std::optional<Sites> unique = without_repeats(context, inputs);
  const auto [starts, outs, ins] =
      Matcher(context, problem, outputs ? *outputs : inputs, unique ? *unique : inputs,
              problem.transposed ? Towards::kCoarse : Towards::kFine,
              problem.offsets ? &*problem.offsets : nullptr)
          .run();
  return {starts, in_order, ins, outs, problem.out_coords, out_order};
}

}  // namespace gatherops::sparse
