#include "ops/deform_attn/cpu/backward.h"

namespace gatherops::deform {
namespace {

void run_passes(const Context& context, const BackwardProblem& problem, const GatherPlan& plan) {
  const Gradients& wanted = problem.gradients;
  if (wanted.of_points()) point_gradients(context, problem, plan);
  if (wanted.value) value_gradient(context, problem, problem.grad_output, *wanted.value);
}

}  // namespace

void deform_backward_packed(const Context& context, const BackwardProblem& problem,
                            const Config& config) {
  run_passes(context, problem, plan_gather(problem, config, true));
}

void deform_backward_in_place(const Context& context, const BackwardProblem& problem,
                              const Config& config) {
  run_passes(context, problem, plan_gather(problem, config, false));
}

}  // namespace gatherops::deform
