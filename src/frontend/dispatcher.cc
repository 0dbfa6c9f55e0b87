#include "frontend/dispatcher.h"

#include <algorithm>
#include <cstdio>
#include <limits>
#include <utility>

#include "core/parallel.h"
#include "core/text.h"
#include "frontend/kernel_list.h"

namespace gatherops {
namespace {

thread_local KernelLog* current_log = nullptr;
thread_local int max_processors = std::numeric_limits<int>::max();

bool traces_calls() {
  static const bool on = is_switched_on("GATHEROPS_TRACE");
  return on;
}

}  // namespace

KernelLog::KernelLog() : outer_(std::exchange(current_log, this)) {}
KernelLog::~KernelLog() { current_log = outer_; }

ProcessorLimit::ProcessorLimit(int processors)
    : outer_(std::exchange(max_processors, processors)) {}
ProcessorLimit::~ProcessorLimit() { max_processors = outer_; }

Dispatcher::Dispatcher(const Checker& check, const Context& context)
    : check_(check), context_(context), log_(current_log), tracing_(traces_calls()) {
  context_.cpu_backend = check.cpu_backend(context);
  if (context.kernels.empty()) {
    preferred_ = default_preferred_kernels();
  } else {
    named_by_context_ = kernels_named(context.kernels, concat(check.op(), ": context.kernels"));
    preferred_ = named_by_context_;
  }
  if (check.on_gpu()) cuda::throw_recorded_fault(check.device().index);
}

Dispatcher::~Dispatcher() { print_trace(); }

cuda::Queue& Dispatcher::queue() {
  return queue_ ? *queue_ : queue_.emplace(context_, check_.device(), check_.op());
}

simd::Capabilities Dispatcher::cpu_capabilities() const {
  return simd::capabilities_of(context_.cpu_backend, available_threads(context_));
}

cuda::Capabilities Dispatcher::gpu_capabilities() const {
  cuda::Capabilities card = cuda::capabilities(check_.device().index);
  card.processors = std::min(card.processors, max_processors);
  return card;
}

void Dispatcher::add_to_trace(std::string_view kernel, const Config& config) {
  trace_ +=
      concat(trace_.empty() ? "" : "; ", kernel, config.begin() == config.end() ? "" : " ", config);
}

void Dispatcher::print_trace() {
  if (!std::exchange(tracing_, false)) return;
  const std::string_view op = check_.op();
  const std::string where =
      check_.on_gpu() ? concat(check_.device()) : std::string(name_of(context_.cpu_backend));
  // One write, so that the lines of several threads do not mix.
  std::fprintf(stderr, "gatherops: %.*s on %s: %s\n", static_cast<int>(op.size()), op.data(),
               where.c_str(), trace_.empty() ? "no kernel" : trace_.c_str());
}

}  // namespace gatherops
