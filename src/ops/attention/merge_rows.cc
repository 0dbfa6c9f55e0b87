#include "ops/attention/merge_rows.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/element.h"
#include "core/parallel.h"
#include "core/token_rows.h"

namespace gatherops::attend {
namespace {

constexpr double kNoKeys = -std::numeric_limits<double>::infinity();

template <class Body>
void for_each_merged_row(const Context& context, const TensorView& out, const Body& body) {
  constexpr Index kRowsPerTask = 64;
  const int threads =
      useful_threads(context, 2.0 * static_cast<double>(element_count(out.shape())));
  parallel_ranges(context, threads, element_count(without_last(out.shape())),
                  task_size(kRowsPerTask), [&](int /*worker*/, Range rows) {
                    for (Index row = rows.begin; row < rows.end; ++row) body(row);
                  });
}

}  // namespace

void merge_rows(const Context& context, const MergeCall& call, Blend* blend) {
  const TokenRows a(call.outs[0], 0);
  const TokenRows b(call.outs[1], 0);
  const MutableTokenRows to(call.out, 0);
  const DType lse_dtype = call.lse.dtype();
  const auto merge_row = [&](Index row) {
    const double lse_a = lse_of_part(load_element(lse_dtype, element_at(call.lses[0], row)));
    const double lse_b = lse_of_part(load_element(lse_dtype, element_at(call.lses[1], row)));
    double lse = lse_a == kNoKeys ? lse_b : lse_a;
    if (lse == kNoKeys) {
      for (Index c = 0; c < to.columns(); ++c) set(to.token(row), 0, c, 0);
    } else if (lse_a == kNoKeys || lse_b == kNoKeys) {
      copy_columns((lse_b == kNoKeys ? a : b).token(row), to.token(row), 0,
                   {.begin = 0, .end = to.columns()});
    } else {
      const double lse_max = std::max(lse_a, lse_b);
      const double share_a = std::exp(lse_a - lse_max);
      const double share_b = std::exp(lse_b - lse_max);
      const double sum = share_a + share_b;
      blend(a.token(row), share_a / sum, b.token(row), share_b / sum, to.token(row));
      lse = lse_max + std::log(sum);
    }
    store_element(lse_dtype, element_at(call.lse, row), lse);
  };

  for_each_merged_row(context, call.outs[0], merge_row);
}

void merge_rows_backward(const Context& context, const MergeBackwardCall& call,
                         SplitGradient* split) {
  const TokenRows incoming(call.incoming.output, 0);
  const std::array outs{TokenRows(call.outs[0], 0), TokenRows(call.outs[1], 0)};
  const std::array to{MutableTokenRows(call.grad_outs[0], 0),
                      MutableTokenRows(call.grad_outs[1], 0)};
  const DType lse_dtype = call.lses[0].dtype();
  for_each_merged_row(context, call.outs[0], [&](Index row) {
    const auto read = [&](const TensorView& lse) {
      return load_element(lse_dtype, element_at(lse, row));
    };
    const std::array lses{lse_of_part(read(call.lses[0])), lse_of_part(read(call.lses[1]))};
    const double grad_lse = call.incoming.lse ? read(*call.incoming.lse) : 0;
    std::array<double, 2> grad_lses{};
    if (lses[0] != kNoKeys && lses[1] != kNoKeys) {
      const std::array shares{1 / (1 + std::exp(lses[1] - lses[0])),
                              1 / (1 + std::exp(lses[0] - lses[1]))};
      const double dot = split(incoming.token(row), {outs[0].token(row), outs[1].token(row)},
                               shares, {to[0].token(row), to[1].token(row)});
      grad_lses = {shares[0] * (grad_lse + shares[1] * dot),
                   shares[1] * (grad_lse - shares[0] * dot)};
    } else {
      for (int i = 0; i < 2; ++i) {
        const MutableRows gradient = to[i].token(row);
        if (lses[i] == kNoKeys) {
          for (Index c = 0; c < gradient.columns; ++c) set(gradient, 0, c, 0);
        } else {
          copy_columns(incoming.token(row), gradient, 0, {0, gradient.columns});
          grad_lses[i] = grad_lse;
        }
      }
    }
    for (int i = 0; i < 2; ++i)
      store_element(lse_dtype, element_at(call.grad_lses[i], row), grad_lses[i]);
  });
}

}  // namespace gatherops::attend
