// Runs a plan's prefill and decode tasks from one queue, and then merges the sequences that were
// cut.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include <optional>

#include "core/config.h"
#include "core/workers.h"
#include "ops/attention/cpu/decode-inl.h"
#include "ops/attention/cpu/prefill-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {
namespace {

class Worker {
 public:
  Worker(const Context& context, const Problem& problem, const Plan& plan, const Results& results,
         Packing packing)
      : plan_(plan) {
    if (plan.most_decode_rows > 0)
      decode_.emplace(context, problem, results, plan.most_decode_rows);
    if (plan.most_prefill_rows > 0)
      prefill_.emplace(context, problem, results, plan.most_prefill_rows, packing);
  }

  void run(Index index) {
    const Task& task = plan_.tasks[index];
    if (task.decodes && decode_) decode_->run(task);
    if (!task.decodes && prefill_) prefill_->run(task);
  }

 private:
  const Plan& plan_;
  std::optional<DecodeKernel> decode_;
  std::optional<PrefillKernel> prefill_;
};

void run(const Context& context, const Problem& problem, const Plan& plan, Packing packing) {
  const Results results(context, problem, plan);
  run_workers<Worker>(context, plan.threads, std::ssize(plan.tasks), problem, plan, results,
                      packing);
  parallel_for(context,
               useful_threads(context, static_cast<double>(plan.partials * results.stride())),
               std::ssize(plan.splits) * problem.heads, [&](int /*worker*/, Index task) HWY_ATTR {
                 results.merge(plan.splits[task / problem.heads], task % problem.heads);
               });
}

}  // namespace
}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::attend {
namespace {

void run_plan(const Context& context, const Problem& problem, const Config& config,
              Index decode_rows, Packing packing = Packing::kNone) {
  const Plan plan = make_plan(problem, static_cast<int>(config["threads"]), decode_rows);
  GATHEROPS_DISPATCH(context.cpu_backend, run)(context, problem, plan, packing);
}

}  // namespace

void attention_prefill(const Context& context, const Problem& problem, const Config& config) {
  run_plan(context, problem, config, 0);
}

void attention_decode(const Context& context, const Problem& problem, const Config& config) {
  run_plan(context, problem, config, kMostDecodeRows);
}

void attention_bf16(const Context& context, const Problem& problem, const Config& config) {
  run_plan(context, problem, config, problem.dropout.active() ? 0 : kMostDecodeRows,
           Packing::kScores);
}

void attention_bf16_fast(const Context& context, const Problem& problem, const Config& config) {
  run_plan(context, problem, config, kMostDecodeRows, Packing::kAll);
}

void attention_mixed(const Context& context, const Problem& problem, const Config& config) {
  run_plan(context, problem, config, kMostDecodeRows);
}

}  // namespace gatherops::attend
#endif
