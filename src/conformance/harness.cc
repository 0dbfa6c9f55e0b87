#include "conformance/harness.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <exception>
#include <new>
#include <stdexcept>

#include "core/element.h"
#include "core/parallel.h"
#include "core/text.h"
#include "cuda/queue.h"
#include "frontend/dispatcher.h"
#include "gatherops/thread_pool.h"

namespace gatherops::conformance {
namespace {

using Tensors = std::vector<GuardedTensor>;

template <class... Pieces>
void require(bool condition, const Pieces&... complaint) {
  if (!condition) throw std::runtime_error(concat(complaint...));
}

/// Claims many threads and runs their jobs backwards on one, as a nested parallel region may.
class BackwardsExecutor final : public Executor {
 public:
  [[nodiscard]] int num_threads() const override { return 13; }
  void run(int count, Job job, void* state) override {
    for (int index = count - 1; index >= 0; --index) job(state, index);
  }
};

/// Notes whether a call ever handed out more than one job.
class SplitWatcher final : public Executor {
 public:
  explicit SplitWatcher(Executor& executor) : executor_(executor) {}
  [[nodiscard]] int num_threads() const override { return executor_.num_threads(); }
  void run(int count, Job job, void* state) override {
    split_ |= count > 1;
    executor_.run(count, job, state);
  }
  [[nodiscard]] bool split() const { return split_; }

 private:
  Executor& executor_;
  bool split_ = false;
};

class PoisoningAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes) override {
    outstanding_ += bytes;
    return std::memset(::operator new(bytes, std::align_val_t{kAlignment}), 0xFF, bytes);
  }
  void deallocate(void* data, std::size_t bytes) noexcept override {
    outstanding_ -= bytes;
    ::operator delete(data, std::align_val_t{kAlignment});
  }
  [[nodiscard]] std::size_t outstanding() const { return outstanding_; }

 private:
  std::size_t outstanding_ = 0;
};

Tensors lay_out(const Case& test) {
  Tensors tensors;
  for (const Operand& operand : test.operands) {
    tensors.emplace_back(operand.dtype, operand.shape, operand.layout);
    if (operand.values) tensors.back().assign(*operand.values);
  }
  return tensors;
}

/// Contiguous float64 copies of the rounded inputs.
Tensors widen(const Case& test, const Tensors& narrow) {
  Tensors wide;
  for (std::size_t i = 0; i < narrow.size(); ++i) {
    const Operand& operand = test.operands[i];
    wide.emplace_back(is_floating(operand.dtype) ? DType::kFloat64 : operand.dtype, operand.shape,
                      Layout::kContiguous);
    if (operand.values) wide.back().assign(narrow[i].values());
  }
  return wide;
}

Tensors run(const Case& test, Tensors tensors, CpuBackend backend, std::string_view kernel,
            Executor& executor) {
  std::vector<MutableTensorView> views;
  for (GuardedTensor& tensor : tensors) views.push_back(tensor.view());
  PoisoningAllocator allocator;
  test.call(
      {.executor = &executor, .allocator = &allocator, .cpu_backend = backend, .kernels = kernel},
      views);
  require(allocator.outstanding() == 0, "scratch memory was not returned");
  return tensors;
}

/// Returns the largest error as a fraction of what is allowed.
double compare(const Operand& operand, const std::vector<double>& actual,
               const std::vector<double>& expected, const Case& test, bool on_gpu) {
  double scale = 1;
  for (const double value : expected) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  double noise = scale * (operand.dtype == DType::kFloat64 ? 0x1p-49 : 0x1p-20);
  if ((on_gpu || test.fast) && test.rounds_weights && is_half(operand.dtype))
    noise += ulp_at(operand.dtype, 1) / 2;
  if (on_gpu && test.rounds_gradients && is_half(operand.dtype))
    noise += 2 * ulp_at(operand.dtype, scale);

  double worst = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    bool matches = std::isnan(expected[i]) ? std::isnan(actual[i]) : actual[i] == expected[i];
    if (std::isfinite(expected[i]) && !is_quantized(operand.dtype)) {
      const double error =
          std::abs(actual[i] - expected[i]) / (ulp_at(operand.dtype, expected[i]) + noise);
      matches = error <= 1;
      worst = std::max(worst, error);
    } else if (test.sums_infinities) {
      matches = !std::isfinite(actual[i]);
    }
    require(matches, operand.name, " element ", i, " is ", actual[i], ", expected ", expected[i],
            " (off by ", actual[i] - expected[i], ")");
  }
  return worst;
}

double check_results(const Case& test, const Tensors& fresh, const Tensors& actual,
                     const Tensors& expected, bool on_gpu) {
  double worst = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const Operand& operand = test.operands[i];
    if (operand.values && !operand.in_place) {
      require(actual[i].same_bytes(fresh[i]), "the input ", operand.name, " was written to");
    } else {
      require(actual[i].guards_intact(), "a guard byte of ", operand.name, " was written to");
      worst =
          std::max(worst, compare(operand, actual[i].values(), expected[i].values(), test, on_gpu));
    }
  }
  return worst;
}

Verdict check_backend(const Case& test, const Tensors& fresh, const Tensors& expected,
                      CpuBackend backend, std::string_view kernel) {
  ThreadPool one_thread(1);
  const Tensors actual = run(test, fresh, backend, kernel, one_thread);
  Verdict verdict{.backend = name_of(backend),
                  .worst_error = check_results(test, fresh, actual, expected, false),
                  .split = true};

  const FineSplitting finely;
  ThreadPool three_threads(3);
  BackwardsExecutor backwards;
  for (Executor* executor : std::array<Executor*, 2>{&three_threads, &backwards}) {
    SplitWatcher watcher(*executor);
    const Tensors again = run(test, fresh, backend, kernel, watcher);
    verdict.split &= watcher.split();
    for (std::size_t i = 0; i < actual.size(); ++i) {
      require(again[i].same_bytes(actual[i]), test.operands[i].name, " has other bits on ",
              executor->num_threads(), " threads than on one");
    }
  }
  return verdict;
}

Tensors run_on_gpu(const Case& test, Tensors tensors, const Context& context) {
  constexpr Device kGpu{.type = DeviceType::kCuda};
  cuda::Queue queue(context, kGpu);
  std::vector<std::byte*> copies;
  std::vector<MutableTensorView> views;
  for (GuardedTensor& tensor : tensors) {
    const std::span<std::byte> bytes = tensor.bytes();
    const MutableTensorView view = tensor.view();
    copies.push_back(queue.scratch<std::byte>(std::ssize(bytes)));
    cuda::copy_and_wait(copies.back(), bytes.data(), bytes.size(), context.stream);
    views.emplace_back(copies.back() + (static_cast<std::byte*>(view.data()) - bytes.data()),
                       view.dtype(), view.shape(), view.strides(), kGpu);
  }
  test.call(context, views);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    cuda::copy_and_wait(tensors[i].bytes().data(), copies[i], tensors[i].bytes().size(),
                        context.stream);
  }
  cuda::throw_recorded_fault(kGpu.index);
  return tensors;
}

Tensors run_reference(const Case& test, const Tensors& fresh) {
  ThreadPool one_thread(1);
  return run(test, widen(test, fresh), CpuBackend::kReference, {}, one_thread);
}

Verdict check_gpu(const Case& test, const Tensors& fresh, const Tensors& expected,
                  const Context& host, std::string_view kernel) {
  std::array<Tensors, 3> runs;
  for (int run = 0; run < std::ssize(runs); ++run) {
    const ProcessorLimit limit(run == 2 ? 1 : std::numeric_limits<int>::max());
    Context context = run == 0 ? Context{} : host;
    context.deterministic = run < 2;
    context.check_indices = run == 1;
    context.kernels = kernel;
    runs[run] = run_on_gpu(test, fresh, context);
  }
  const double worst = std::max(check_results(test, fresh, runs[0], expected, true),
                                check_results(test, fresh, runs[2], expected, true));
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    require(runs[1][i].same_bytes(runs[0][i]), test.operands[i].name,
            " has other bits on a second run");
  }
  return {.backend = "cuda", .worst_error = worst};
}

/// Calls `check(kernel)` with no name, and then with that of each kernel that applied but did not
/// run, unless it is among `done`.
template <class Check>
Verdict judge(const Case& test, std::string_view backend, const std::set<std::string_view>& done,
              const Check& check) {
  const KernelLog log;
  Verdict verdict{.backend = backend};
  std::string_view forced;
  try {
    verdict = check(forced);
    for (const std::string_view kernel : std::set(log.applicable)) {
      if (log.chosen.contains(kernel) || done.contains(kernel)) continue;
      forced = kernel;
      verdict.worst_error = std::max(verdict.worst_error, check(forced).worst_error);
      require(log.chosen.contains(forced), "the kernel did not run");
    }
  } catch (const std::exception& error) {
    verdict.failure = concat(test.description, " on ", backend, forced.empty() ? "" : " with ",
                             forced, ": ", error.what());
  }
  verdict.kernels = log.chosen;
  return verdict;
}

}  // namespace

std::vector<Verdict> run_case(const Case& test) {
  const Tensors fresh = lay_out(test);
  const Tensors expected = run_reference(test, fresh);
  const auto verdict_of = [&](CpuBackend backend, const std::set<std::string_view>& done) {
    return judge(test, name_of(backend), done, [&](std::string_view kernel) {
      return check_backend(test, fresh, expected, backend, kernel);
    });
  };
  // Scalar kernels are the same code on every back end.
  const Verdict scalar = verdict_of(CpuBackend::kReference, {});
  std::vector<Verdict> verdicts;
  for (const CpuBackend backend : available_cpu_backends()) {
    verdicts.push_back(backend == CpuBackend::kReference ? scalar
                                                         : verdict_of(backend, scalar.kernels));
  }
  return verdicts;
}

Verdict run_case_on_gpu(const Case& test, const Context& host) {
  const Tensors fresh = lay_out(test);
  const Tensors expected = run_reference(test, fresh);
  return judge(test, "cuda", test.spared_kernels, [&](std::string_view kernel) {
    return check_gpu(test, fresh, expected, host, kernel);
  });
}

}  // namespace gatherops::conformance
