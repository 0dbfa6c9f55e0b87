// Runs a backward plan: the heads that threads share, round by round, and then the whole ones.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu/backward.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <span>
#include <vector>

#include "core/config.h"
#include "core/workers.h"
#include "ops/attention/cpu/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {
namespace {

Index keys_of(const Problem& problem, const BackwardHead& head) {
  return problem.sequences[head.sequence].keys;
}

class HeadWorker {
 public:
  HeadWorker(const Context& context, const BackwardProblem& problem, const HeadGroup& group,
             const SinkGradient& sinks, Packing packing)
      : problem_(problem),
        group_(group),
        packed_(packing != Packing::kNone),
        strip_(context, problem, group, sinks, packing),
        copies_(context, most([&](const BackwardHead& head) {
                  return KeyCopies::floats_for(problem, head, packed_);
                })),
        sums_(context, most([&](const BackwardHead& head) { return keys_of(problem, head); }) *
                           KeySums::floats_per_key(problem)) {}

  void run(Index task) {
    const BackwardHead& head = group_.heads[task];
    const Range keys{0, keys_of(problem_, head)};
    const KeyCopies copies(problem_, head, packed_, copies_.data());
    const KeySums sums(problem_, keys.size(), sums_.data());
    copies.fill(problem_, keys);
    sums.clear(keys);
    for (const Range rows : Parts({0, head.rows}, group_.strip_rows))
      strip_.run(copies, rows, &sums);
    sums.write(problem_.sequences[head.sequence], head.kv_head, keys);
  }

 private:
  template <class SizeOf>
  [[nodiscard]] Index most(const SizeOf& size_of_head) const {
    return size_of_head(std::ranges::max(group_.heads, {}, size_of_head));
  }

  const BackwardProblem& problem_;
  const HeadGroup& group_;
  bool packed_;
  Strip strip_;
  Scratch<float> copies_;
  Scratch<float> sums_;
};

/// A round's strips first keep their weights and those weights' gradients. Each thread then adds
/// them to its own keys' sums, in the order of the rows, so no sums wait to be added up.
class SharedHeads {
 public:
  SharedHeads(const Context& context, const BackwardProblem& problem, const HeadGroup& group,
              int threads, bool packed)
      : context_(context),
        problem_(problem),
        group_(group),
        threads_(threads),
        floats_(context, 0) {
    const auto sum_floats = [&](const BackwardHead& head) {
      return round_up(keys_of(problem, head) * KeySums::floats_per_key(problem), 16);
    };
    Index size = 0;
    for (const BackwardHead& head : group.heads)
      size += KeyCopies::floats_for(problem, head, packed) + sum_floats(head);
    floats_ = Scratch<float>(context, size);
    float* next = floats_.data();
    for (const BackwardHead& head : group.heads) {
      heads_.push_back({{problem, head, packed, next + sum_floats(head)},
                        {problem, keys_of(problem, head), next}});
      next += KeyCopies::floats_for(problem, head, packed) + sum_floats(head);
    }
  }

  void run(Index round_strips, const SinkGradient& sinks, Packing packing) const {
    auto strips = make_workers<Strip>(context_, problem_, group_, sinks, packing);
    strips.reserve(round_strips);
    std::vector<Piece> all = list_strips();
    const std::vector<Piece> runs = list_runs_of_keys();
    for_each(runs, [&](const Head& head, const Piece& run) HWY_ATTR {
      head.copies.fill(problem_, run.range);
      head.sums.clear(run.range);
    });
    for (const Range places : Parts({0, std::ssize(all)}, round_strips)) {
      const std::span round(all.data() + places.begin, places.size());
      std::ranges::stable_sort(round, {}, &Piece::head);
      for (Index i = 0; i < places.size(); ++i) round[i].strips = {i, i + 1};
      for_each(deal_heaviest_first(std::vector(round.begin(), round.end()), threads_),
               [&](const Head& head, const Piece& strip)
                   HWY_ATTR { strips[strip.strips.begin].run(head.copies, strip.range, nullptr); });
      if (!problem_.grad_k && !problem_.grad_v) continue;
      for_each(list_keys(round), [&](const Head& head, const Piece& keys) HWY_ATTR {
        for (Index i = keys.strips.begin; i < keys.strips.end; ++i)
          strips[i].add_kept(keys.range, head.sums);
      });
    }
    for_each(runs, [&](const Head& head, const Piece& run) HWY_ATTR {
      const BackwardHead& which = head.copies.head();
      head.sums.write(problem_.sequences[which.sequence], which.kv_head, run.range);
    });
  }

 private:
  struct Head {
    KeyCopies copies;
    KeySums sums;
  };

  /// Some rows or keys of one head.
  struct Piece {
    Index head;
    Range range;
    Range strips{};  ///< The round's that it concerns.
    Index cost = 0;
  };

  template <class Body>
  void for_each(const std::vector<Piece>& pieces, const Body& body,
                std::source_location where = std::source_location::current()) const {
    parallel_for(context_, {threads_, where}, std::ssize(pieces),
                 [&](int, Index i) HWY_ATTR { body(heads_[pieces[i].head], pieces[i]); });
  }

  [[nodiscard]] Range keys_seen(const Piece& strip) const {
    return keys_of_rows(problem_, problem_.sequences[group_.heads[strip.head].sequence],
                        strip.range);
  }

  /// The heads take turns, so that a round's strips are alike, and its keys many.
  [[nodiscard]] std::vector<Piece> list_strips() const {
    std::vector<Piece> strips;
    for (Index head = 0; head < std::ssize(heads_); ++head) {
      for (const Range rows : Parts({0, group_.heads[head].rows}, group_.strip_rows)) {
        Piece& strip = strips.emplace_back(Piece{head, rows});
        strip.cost = rows.size() * keys_seen(strip).size();
      }
    }
    std::ranges::stable_sort(strips, {}, [](const Piece& strip) { return strip.range.begin; });
    return strips;
  }

  [[nodiscard]] std::vector<Piece> list_runs_of_keys() const {
    std::vector<Piece> runs;
    for (Index head = 0; head < std::ssize(heads_); ++head) {
      const Index keys = keys_of(problem_, group_.heads[head]);
      for (const Range run : Parts({0, keys}, task_size(256, keys, threads_)))
        runs.push_back({head, run});
    }
    return runs;
  }

  /// `round` is sorted by head, and then by row.
  [[nodiscard]] std::vector<Piece> list_keys(std::span<const Piece> round) const {
    std::vector<Piece> spans;
    for (const Piece& strip : round) {
      const Range seen = keys_seen(strip);
      if (seen.empty()) continue;
      if (spans.empty() || spans.back().head != strip.head)
        spans.push_back({strip.head, seen, strip.strips});
      spans.back().range.end = seen.end;
      spans.back().strips.end = strip.strips.end;
    }
    Index keys = 0;
    for (const Piece& span : spans) keys += span.range.size();
    Index step = kTileKeys;
    while (step > kTileKeys / 8 && keys < 4 * step * threads_) step /= 2;
    std::vector<Piece> pieces;
    for (const Piece& span : spans) {
      for (const Range run : Parts({span.range.begin / step * step, span.range.end}, step))
        pieces.push_back({span.head, run, span.strips});
    }
    return pieces;
  }

  const Context& context_;
  const BackwardProblem& problem_;
  const HeadGroup& group_;
  int threads_;
  Scratch<float> floats_;
  std::vector<Head> heads_;
};

void run_strips(const Context& context, const BackwardProblem& problem, const Config& config,
                Packing packing) {
  const auto threads = static_cast<int>(config["threads"]);
  const BackwardPlan plan = plan_backward(problem, threads, config["strip_rows"]);
  const SinkGradient sinks(context, problem);
  if (!plan.shared.heads.empty())
    SharedHeads(context, problem, plan.shared, threads, packing != Packing::kNone)
        .run(plan.round_strips, sinks, packing);
  run_workers<HeadWorker>(context, threads, std::ssize(plan.whole.heads), problem, plan.whole,
                          sinks, packing);
  sinks.write();
}

}  // namespace
}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::attend {

void attention_backward_strips(const Context& context, const BackwardProblem& problem,
                               const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, run_strips)(context, problem, config, Packing::kNone);
}

void attention_backward_bf16(const Context& context, const BackwardProblem& problem,
                             const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, run_strips)(context, problem, config, Packing::kScores);
}

}  // namespace gatherops::attend
#endif
