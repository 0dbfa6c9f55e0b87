#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "cuda/chooser.h"
#include "frontend/checker.h"
#include "simd/chooser.h"

namespace gatherops {

/// While it lives, it collects what the choosers do for this thread's calls.
class KernelLog {
 public:
  KernelLog();
  ~KernelLog();
  KernelLog(const KernelLog&) = delete;
  KernelLog& operator=(const KernelLog&) = delete;

  std::set<std::string_view> chosen;
  /// Those that would have run, had they been preferred.
  std::set<std::string_view> applicable;

 private:
  KernelLog* outer_;
};

/// While it lives, this thread's calls plan for a GPU with at most so many multiprocessors.
class ProcessorLimit {
 public:
  explicit ProcessorLimit(int processors);
  ~ProcessorLimit();
  ProcessorLimit(const ProcessorLimit&) = delete;
  ProcessorLimit& operator=(const ProcessorLimit&) = delete;

 private:
  int outer_;
};

/// One of a call's several kernels, which runs if `call` is present.
template <class Chooser>
struct Step {
  const Chooser& chooser;
  const std::optional<typename Chooser::Call>& call;
};

template <class Chooser, class Call>
Step(const Chooser&, const Call&) -> Step<Chooser>;

/// Takes one checked call to its kernels: asks the choosers, prints the trace, and runs them.
class Dispatcher {
 public:
  /// Throws Error if the context names a back end or a kernel that is not there, or if an earlier
  /// call on the same GPU has met a bad index.
  Dispatcher(const Checker& check, const Context& context);
  ~Dispatcher();
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  template <class Chooser>
  auto run(const Chooser& chooser, const Chooser::Call& call) {
    const auto choice = choose(chooser, call);
    print_trace();
    return start<Chooser>(choice, call);
  }

  /// Chooses for all steps before it runs any, so that they share one line of the trace.
  template <class... Choosers>
  void run_all(const Step<Choosers>&... steps) {
    const std::tuple choices{
        (steps.call ? std::optional(choose(steps.chooser, *steps.call)) : std::nullopt)...};
    print_trace();
    std::apply(
        [&](const auto&... choice) {
          ((choice && steps.call ? start<Choosers>(*choice, *steps.call) : void()), ...);
        },
        choices);
  }

  /// For a call on a GPU.
  cuda::Queue& queue();

 private:
  template <class Chooser>
  static constexpr bool kOnGpu = std::is_same_v<typename Chooser::Capabilities, cuda::Capabilities>;

  template <class Chooser>
  [[nodiscard]] auto capabilities() const {
    if constexpr (kOnGpu<Chooser>) {
      return gpu_capabilities();
    } else {
      return cpu_capabilities();
    }
  }

  template <class Chooser>
  Chooser::Choice choose(const Chooser& chooser, const Chooser::Call& call) {
    const auto machine = capabilities<Chooser>();
    const auto choice = chooser.choose(call, machine, preferred_);
    if (tracing_) add_to_trace(choice.kernel->name, choice.config);
    if (log_ != nullptr) {
      log_->chosen.insert(choice.kernel->name);
      for (const auto& kernel : chooser.kernels()) {
        if (kernel.applies(call, machine)) log_->applicable.insert(kernel.name);
      }
    }
    return choice;
  }

  template <class Chooser>
  auto start(const Chooser::Choice& choice, const Chooser::Call& call) {
    if constexpr (kOnGpu<Chooser>) {
      return choice.kernel->run(queue(), call, choice.config);
    } else {
      return choice.kernel->run(context_, call, choice.config);
    }
  }

  [[nodiscard]] simd::Capabilities cpu_capabilities() const;
  [[nodiscard]] cuda::Capabilities gpu_capabilities() const;
  void add_to_trace(std::string_view kernel, const Config& config);
  void print_trace();

  const Checker& check_;
  Context context_;
  std::vector<std::string_view> named_by_context_;
  std::span<const std::string_view> preferred_;
  KernelLog* log_;
  bool tracing_;  // Until the line is printed.
  std::string trace_;
  std::optional<cuda::Queue> queue_;
};

}  // namespace gatherops
