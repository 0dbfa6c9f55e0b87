#include "conformance/harness.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <exception>
#include <new>
#include <stdexcept>

#include "core/element.h"
#include "core/text.h"
#include "gatherops/thread_pool.h"

namespace gatherops::conformance {
namespace {

using Tensors = std::vector<GuardedTensor>;

template <class... Parts>
void require(bool condition, const Parts&... complaint) {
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

Tensors run(const Case& test, Tensors tensors, CpuBackend backend, Executor& executor) {
  std::vector<MutableTensorView> views;
  for (GuardedTensor& tensor : tensors) views.push_back(tensor.view());
  PoisoningAllocator allocator;
  test.call({.executor = &executor, .allocator = &allocator, .cpu_backend = backend}, views);
  require(allocator.outstanding() == 0, "scratch memory was not returned");
  return tensors;
}

/// Returns the largest error as a fraction of what is allowed.
double compare(const Operand& operand, const std::vector<double>& actual,
               const std::vector<double>& expected, bool sums_infinities) {
  double scale = 1;
  for (const double value : expected) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  const double noise = scale * (operand.dtype == DType::kFloat64 ? 0x1p-49 : 0x1p-20);

  double worst = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    bool matches = std::isnan(expected[i]) ? std::isnan(actual[i]) : actual[i] == expected[i];
    if (std::isfinite(expected[i])) {
      const double error =
          std::abs(actual[i] - expected[i]) / (ulp_at(operand.dtype, expected[i]) + noise);
      matches = error <= 1;
      worst = std::max(worst, error);
    } else if (sums_infinities) {
      matches = !std::isfinite(actual[i]);
    }
    require(matches, operand.name, " element ", i, " is ", actual[i], ", expected ", expected[i],
            " (off by ", actual[i] - expected[i], ")");
  }
  return worst;
}

double check_backend(const Case& test, const Tensors& fresh, const Tensors& expected,
                     CpuBackend backend) {
  ThreadPool one_thread(1);
  const Tensors actual = run(test, fresh, backend, one_thread);
  double worst = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const Operand& operand = test.operands[i];
    if (operand.values && !operand.in_place) {
      require(actual[i].same_bytes(fresh[i]), "the input ", operand.name, " was written to");
    } else {
      require(actual[i].guards_intact(), "a guard byte of ", operand.name, " was written to");
      worst = std::max(
          worst, compare(operand, actual[i].values(), expected[i].values(), test.sums_infinities));
    }
  }

  ThreadPool three_threads(3);
  BackwardsExecutor backwards;
  for (Executor* executor : std::array<Executor*, 2>{&three_threads, &backwards}) {
    const Tensors again = run(test, fresh, backend, *executor);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      require(again[i].same_bytes(actual[i]), test.operands[i].name, " has other bits on ",
              executor->num_threads(), " threads than on one");
    }
  }
  return worst;
}

}  // namespace

std::vector<Verdict> run_case(const Case& test) {
  const Tensors fresh = lay_out(test);
  ThreadPool one_thread(1);
  const Tensors expected = run(test, widen(test, fresh), CpuBackend::kReference, one_thread);

  std::vector<Verdict> verdicts;
  for (const CpuBackend backend : available_cpu_backends()) {
    Verdict& verdict = verdicts.emplace_back(Verdict{.backend = backend});
    try {
      verdict.worst_error = check_backend(test, fresh, expected, backend);
    } catch (const std::exception& error) {
      verdict.failure = concat(test.description, " on ", name_of(backend), ": ", error.what());
    }
  }
  return verdicts;
}

}  // namespace gatherops::conformance
