#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "conformance/guarded_tensor.h"
#include "gatherops/context.h"

// Runs a call on every back end against the reference. An operator joins by adding a Suite.
#include "registry/operators.h"

namespace gatherops::conformance {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

struct Operand {
  std::string name;
  DType dtype;
  Dims shape;
  Layout layout = Layout::kContiguous;
  /// An input's values in row-major order; they are rounded to `dtype`. An output has none.
  std::optional<std::vector<double>> values{};
  /// For an output that has values beforehand.
  bool in_place = false;
};

struct Case {
  std::string description;
  std::vector<Operand> operands;
  /// Receives one tensor for each operand, in order. Inputs should be of about unit scale.
  std::function<void(const Context&, std::span<const MutableTensorView>)> call;
  /// Whether infinities meet in sums. The order then decides between inf and NaN, so either passes.
  bool sums_infinities = false;
  /// Whether tensor cores take weights that sum to one, rounded to the data's 16 bits. On a GPU,
  /// that may cost an output half an ulp of the largest value, which must be at most 1.
  bool rounds_weights = false;
  /// Whether they also take the scores' gradients, rounded likewise. On a GPU, that may cost a
  /// gradient two ulps of its largest element.
  bool rounds_gradients = false;
  /// Whether the call lets a CPU round those weights too.
  bool fast = false;
  /// GPU kernels that would take it, and that smaller cases test as well.
  std::set<std::string_view> spared_kernels{};
};

struct Suite {
  std::string_view name;
  int cases;
  Case (*make_case)(int index);
  /// Whether its sizes are for the tiles of a GPU, and would only take time on a CPU.
  bool only_for_gpus = false;
  /// False for a call that has too little work ever to share it out on a CPU.
  bool uses_threads = true;
};

#define GATHEROPS_DECLARE_SUITES(name) std::vector<Suite> name##_suites();
GATHEROPS_FOR_EACH_OPERATOR(GATHEROPS_DECLARE_SUITES)
#undef GATHEROPS_DECLARE_SUITES

struct Operator {
  std::string_view name;  ///< Its folder in src/ops.
  std::vector<Suite> suites;
};

inline std::vector<Operator> all_operators() {
#define GATHEROPS_LIST_SUITES(name) {#name, name##_suites()},
  return {GATHEROPS_FOR_EACH_OPERATOR(GATHEROPS_LIST_SUITES)};
#undef GATHEROPS_LIST_SUITES
}

inline std::vector<Suite> all_suites() {
  std::vector<Suite> suites;
  for (const Operator& op : all_operators()) {
    suites.insert(suites.end(), op.suites.begin(), op.suites.end());
  }
  return suites;
}

struct Verdict {
  std::string_view backend;
  /// The largest error, as a fraction of what is allowed.
  double worst_error = 0;
  /// Empty if the back end passed.
  std::string failure{};
  /// Whether both runs on several threads shared their work out. Some cases have too little.
  bool split = false;
  /// Those that ran: the defaults, and then in turn each other kernel that takes the case.
  std::set<std::string_view> kernels{};
};

/// One verdict for each CPU back end that this machine runs. To pass, each of its kernels must
/// - match the reference run on float64 copies, within one ulp plus 2^-20 of the output's scale;
/// - leave inputs and guard bytes alone;
/// - give the same bits on one thread and split finely over several, with NaN in its scratch;
/// - return all of its scratch memory.
std::vector<Verdict> run_case(const Case& test);

/// The same for the first GPU, on which it runs three times. The first two are deterministic and
/// must give the same bits. The second also checks the indices. The third plans for one
/// multiprocessor, so that small cases take the plans of large ones. The last two take their stream
/// and memory from `host`.
Verdict run_case_on_gpu(const Case& test, const Context& host);

}  // namespace gatherops::conformance
