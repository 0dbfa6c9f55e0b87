// Pairs by merging. Both sides are sorted, and a tap is a constant step between keys, so one sweep
// finds a tap's pairs, in order. The same sweep serves a whole line of taps along the last axis,
// whose keys are consecutive.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "core/new_tensor.h"
#include "core/parallel.h"
#include "core/views.h"
#include "ops/sparse/cpu_sites.h"

namespace gatherops::sparse {
namespace {

constexpr Index kChunk = 1024;
constexpr Index kWordBits = 64;
constexpr Index kChunkWords = kChunk / kWordBits;

/// Finds the fine sites in the window of each coarse one. A task is one line of taps for a chunk of
/// coarse sites. A first round marks and counts the hits, and a second writes them in their places.
class Matcher {
 public:
  Matcher(const Context& context, const MapProblem& problem, const Sites& coarse, const Sites& fine)
      : context_(context),
        problem_(problem),
        coarse_(coarse),
        fine_(fine),
        taps_(element_count(problem.kernel_size)),
        line_(last_axis().dilation == 1 ? last_axis().kernel : 1),
        // Without repeats, the opposite tap of a submanifold map has the same pairs, swapped.
        mirrored_(problem.submanifold && coarse.count == fine.count),
        searched_taps_(mirrored_ ? taps_ / 2 + 1 : taps_),
        chunks_(ceil_div(coarse.count, kChunk)),
        lines_(ceil_div(searched_taps_, line_)),
        starts_(context, taps_ * chunks_ + 1),
        found_(context, chunks_ * lines_ * kChunk),
        hits_(context, chunks_ * searched_taps_ * kChunkWords) {}

  /// Returns the tap starts, and the pairs' coarse and fine positions.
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
    for (Index tap = 0; tap <= taps_; ++tap) data_of<Index>(tensors[0])[tap] = start(tap, 0);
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
    return starts_[tap * chunks_ + chunk];
  }
  [[nodiscard]] Index opposite(Index tap) const { return taps_ - 1 - tap; }
  [[nodiscard]] bool is_centre(Index tap) const {
    return problem_.submanifold && tap == opposite(tap);
  }
  [[nodiscard]] std::span<const Key> keys_of(Index chunk) const {
    return coarse_.list().subspan(chunk * kChunk, std::min(kChunk, coarse_.count - chunk * kChunk));
  }

  [[nodiscard]] Key step_of(Index tap) const {
    Key step = 0;
    for (int column = problem_.columns - 1; column > 0; --column) {
      const Axis& axis = problem_.axes[column];
      // Submanifold outputs carry the keys of their windows' centres.
      const Index offset = tap % axis.kernel * axis.dilation;
      step += problem_.layout.step(column, offset - (problem_.submanifold ? axis.padding : 0));
      tap /= axis.kernel;
    }
    return step;
  }

  [[nodiscard]] std::uint64_t* hits_of(Index tap, Index chunk) const {
    return &hits_[(chunk * searched_taps_ + tap) * kChunkWords];
  }

  /// Calls `body(taps, chunk, found)`, where found[i] is a place among the fine sites for the
  /// chunk's site i. Marking a hit moves it on to the next tap's, and writing one moves it back.
  template <class Body>
  void for_each_task(const Body& body) const {
    const int threads = useful_threads(context_, 8.0 * static_cast<double>(coarse_.count * taps_));
    parallel_for(context_, threads, chunks_ * lines_, [&](int, Index task) {
      body(nth_range(task % lines_, line_, searched_taps_), task / lines_, &found_[task * kChunk]);
    });
  }

  /// Finds the first fine site at or past each key plus `step`.
  /// Each step of a sweep waits for the last one's loads, so several sweeps go side by side.
  void search(std::span<const Key> keys, Key step, Row* found) const {
    constexpr Index kSweeps = 4;
    const Key* const sites = fine_.keys.data();
    const auto first_at = [&](Key key) -> Index {
      return std::ranges::lower_bound(fine_.list(), key + step) - fine_.list().begin();
    };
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
    const Key* const sites = fine_.keys.data();
    const Key step = step_of(tap);
    Index hits = 0;
    for (Index word = 0; word < kChunkWords; ++word) {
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

  void write(Index tap, Index chunk, Row* found, Row* all_coarse, Row* all_fine) const {
    const Row* const coarse_positions = &coarse_.positions[chunk * kChunk];
    const Row* const fine_positions = fine_.positions.data();
    Row* const coarse = all_coarse + start(tap, chunk);
    Row* const fine = all_fine + start(tap, chunk);
    Index hits = 0;
    for (Index word = 0; word < kChunkWords; ++word) {
      for (std::uint64_t bits = hits_of(tap, chunk)[word]; bits != 0; bits &= bits - 1) {
        const Index i = word * kWordBits + std::countr_zero(bits);
        coarse[hits] = coarse_positions[i];
        fine[hits++] = fine_positions[--found[i]];
      }
    }
    if (is_centre(tap)) {
      std::copy_n(coarse, hits, fine);
    } else if (mirrored_) {
      std::copy_n(coarse, hits, all_fine + start(opposite(tap), chunk));
      std::copy_n(fine, hits, all_coarse + start(opposite(tap), chunk));
    }
  }

  const Context& context_;
  const MapProblem& problem_;
  const Sites& coarse_;
  const Sites& fine_;
  Index taps_;
  Index line_;
  bool mirrored_;
  Index searched_taps_;
  Index chunks_;
  Index lines_;
  Scratch<Index> starts_;  // [taps, chunks], and the total.
  Scratch<Row> found_;
  Scratch<std::uint64_t> hits_;
};

}  // namespace

FoundPairs cpu_map(const Context& context, const MapProblem& problem) {
  const Tensor order = new_tensor(context, DType::kInt32, {problem.rows()});
  const Sites rows = sorted_inputs(context, problem, data_of<Row>(order));
  const std::optional<Sites> unique = without_repeats(context, rows);
  const Sites& inputs = unique ? *unique : rows;
  if (problem.submanifold) {
    const auto [starts, outs, ins] = Matcher(context, problem, rows, inputs).run();
    return {starts, order, ins, outs, std::nullopt};
  }
  const Sites outputs = reached_outputs(context, problem, inputs);
  const Tensor coords = output_coords(context, problem, outputs);
  if (problem.transposed) {
    const auto [starts, ins, outs] = Matcher(context, problem, inputs, outputs).run();
    return {starts, order, ins, outs, coords};
  }
  const auto [starts, outs, ins] = Matcher(context, problem, outputs, inputs).run();
  return {starts, order, ins, outs, coords};
}

}  // namespace gatherops::sparse
