// Runs a backward plan's tasks strip by strip, and then adds up the parts that ran separately.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu/backward.cc"
#include <hwy/foreach_target.h>

#include "core/config.h"
#include "core/parallel.h"
#include "ops/attention/cpu/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {
namespace {

KeySums sums_at(const BackwardProblem& problem, const BackwardTask& task,
                const Scratch<float>& floats, Index first_key = 0) {
  return {problem, problem.sequences[task.sequence].keys,
          floats.data() + first_key * KeySums::floats_per_key(problem)};
}

class BackwardWorker {
 public:
  BackwardWorker(const Context& context, const BackwardProblem& problem, const BackwardPlan& plan,
                 const SinkGradient& sinks, const Scratch<float>& waiting, Packing packing)
      : problem_(problem),
        plan_(plan),
        waiting_(waiting),
        strip_(context, problem, plan, sinks, packing),
        total_(context, plan.most_keys * KeySums::floats_per_key(problem)),
        part_(context, plan.most_parted_keys * KeySums::floats_per_key(problem)) {}

  void run(Index index) {
    const BackwardTask& task = plan_.tasks[index];
    const Sequence& sequence = problem_.sequences[task.sequence];
    const bool waits = task.first_waiting >= 0;
    const KeySums total = waits ? sums_at(problem_, task, waiting_, task.first_waiting)
                                : sums_at(problem_, task, total_);
    const bool needs_all_keys = !waits || task.rows.begin == 0;
    total.clear(needs_all_keys ? Range{0, sequence.keys}
                               : keys_of_rows(problem_, sequence, task.rows));
    strip_.open(task);
    for (const Range rows : Parts(task.rows, task.part_rows)) {
      if (rows.begin == task.rows.begin) {
        sum_part(rows, total);
        continue;
      }
      const KeySums part = sums_at(problem_, task, part_);
      const Range keys = keys_of_rows(problem_, sequence, rows);
      part.clear(keys);
      sum_part(rows, part);
      total.add(part, keys);
    }
    if (!waits) total.write(sequence, task.kv_head);
  }

 private:
  void sum_part(Range part, const KeySums& sums) {
    for (const Range rows : Parts(part, plan_.strip_rows)) strip_.run(rows, sums);
  }

  const BackwardProblem& problem_;
  const BackwardPlan& plan_;
  const Scratch<float>& waiting_;
  Strip strip_;
  Scratch<float> total_;
  Scratch<float> part_;
};

void add_parts(const BackwardProblem& problem, const BackwardTask& head,
               const Scratch<float>& waiting) {
  const Sequence& sequence = problem.sequences[head.sequence];
  const KeySums total = sums_at(problem, head, waiting, head.first_waiting);
  Index first = head.first_waiting;
  for (const Range rows : Parts({head.part_rows, head.rows.end}, head.part_rows)) {
    first += sequence.keys;
    total.add(sums_at(problem, head, waiting, first), keys_of_rows(problem, sequence, rows));
  }
  total.write(sequence, head.kv_head);
}

void run_strips(const Context& context, const BackwardProblem& problem, const Config& config,
                Packing packing) {
  const auto threads = static_cast<int>(config["threads"]);
  const BackwardPlan plan = plan_backward(problem, threads, config["strip_rows"]);
  const SinkGradient sinks(context, problem);
  const Scratch<float> waiting(context, plan.waiting_keys * KeySums::floats_per_key(problem));
  run_workers<BackwardWorker>(context, threads, std::ssize(plan.tasks), context, problem, plan,
                              sinks, waiting, packing);
  parallel_for(context, threads, std::ssize(plan.splits), [&](int /*worker*/, Index head) HWY_ATTR {
    add_parts(problem, plan.splits[head], waiting);
  });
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
