// The front end of gather, scatter and global_pool: checks the arguments, and hands them to a
// chooser.

#include "core/matrix.h"
#include "core/new_tensor.h"
#include "core/scratch.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "frontend/limits.h"
#include "ops/sparse/lookup/checks.h"
#include "ops/sparse/lookup/cpu/choose.h"
#include "ops/sparse/lookup/cuda/choose.h"

namespace gatherops::sparse {
namespace {

template <class Void>
BasicTensorView<Void> as_entries(const BasicTensorView<Void>& view) {
  return view.rank() == 1 ? with_unit_axis(view, 1) : view;
}

/// Returns them as matrices.
Links check_links(Checker& check, const Links& links) {
  check.input({"rows", links.rows});
  check.index({"rows", links.rows});
  if (links.rows.rank() != 1) check.rank({"rows", links.rows}, 2, "[M, K] or [M]");
  if (!links.weights) return {as_entries(links.rows)};
  check.input({"weights", *links.weights});
  check.floating({"weights", *links.weights});
  check.shape({"weights", *links.weights}, links.rows.shape(), "as rows");
  return {as_entries(links.rows), as_entries(*links.weights)};
}

/// The first entry outside `allowed`, if the values can be read.
std::optional<Index> stray_entry(const Checker& check, const Context& context,
                                 const TensorView& rows, Range allowed) {
  if (rows.empty() || !check.reads_indices(context)) return std::nullopt;
  std::optional<Index> stray;
  for_each_index(cuda::on_host(context, rows), {0, rows.shape()[0]}, [&](Index, Index row) {
    if ((row < allowed.begin || row >= allowed.end) && !stray) stray = row;
  });
  return stray;
}

void check_entries(const Checker& check, const Context& context, const Links& links, Index count) {
  if (const auto row = stray_entry(check, context, links.rows, {-1, count})) {
    check.fail("rows must be -1 or one of the ", count, " rows, got ", *row);
  }
}

void check_reduction(const Checker& check, Reduction reduce) {
  if (reduce > Reduction::kMin) {
    check.fail("reduce must be a sum, mean, maximum or minimum, got ", static_cast<int>(reduce));
  }
}

void check_scatter_limits(const Checker& check, const Links& links, Index num_rows) {
  const Index entries = element_count(links.rows.shape());
  if (entries >= kMaxRows) check.fail("rows must have fewer than 2^31 - 1 entries, got ", entries);
  check_row_count(check, "the result", num_rows);
}

void check_scattered(Checker& check, const Argument& values, const MutableTensorView& output,
                     Reduction reduce) {
  check_reduction(check, reduce);
  check.output({"output", output});
  check.rank({"output", output}, 2, "[rows, C]");
  check.like({"output", output}, values, {output.shape()[0], values.view.shape()[1]}, "[rows, C]");
}

void run_scatter(const Checker& check, const Context& context, const ScatterCall& call) {
  Dispatcher dispatcher(check, context);
  if (call.output.empty()) return;
  check.on_gpu() ? dispatcher.run(kCudaScatter, call) : dispatcher.run(kCpuScatter, call);
}

}  // namespace

void gather(const Context& context, const TensorView& features, const Links& links,
            const MutableTensorView& output) {
  Checker check("sparse.gather");
  check_feature_rows(check, {"features", features}, "[N, C]");
  const Links entries = check_links(check, links);
  check.output({"output", output});
  check.like({"output", output}, {"features", features},
             {links.rows.shape()[0], features.shape()[1]}, "[M, C]");
  check_entries(check, context, entries, features.shape()[0]);
  Dispatcher dispatcher(check, context);
  if (output.empty()) return;
  const GatherCall call{features, entries, output};
  check.on_gpu() ? dispatcher.run(kCudaGather, call) : dispatcher.run(kCpuGather, call);
}

void scatter(const Context& context, const TensorView& values, const Links& links,
             const MutableTensorView& output, Reduction reduce) {
  Checker check("sparse.scatter");
  check_feature_rows(check, {"values", values}, "[M, C]");
  const Links entries = check_links(check, links);
  check.shape({"values", values}, {links.rows.shape()[0], values.shape()[1]}, "[M, C]");
  check_scattered(check, {"values", values}, output, reduce);
  check_scatter_limits(check, entries, output.shape()[0]);
  check_entries(check, context, entries, output.shape()[0]);
  run_scatter(check, context, {{values}, entries, output, reduce});
}

void global_pool(const Context& context, const TensorView& features, const TensorView& samples,
                 const MutableTensorView& output, Reduction reduce) {
  Checker check("sparse.global_pool");
  check_feature_rows(check, {"features", features}, "[N, C]");
  check.index_vector({"samples", samples}, "[N]");
  check.shape({"samples", samples}, {features.shape()[0]}, "[N]");
  check_scattered(check, {"features", features}, output, reduce);
  const Links entries{as_entries(samples)};
  const Index batch_size = output.shape()[0];
  check_scatter_limits(check, entries, batch_size);
  if (const auto sample = stray_entry(check, context, entries.rows, {0, batch_size})) {
    check.fail("samples must be at least 0 and below batch_size, ", batch_size, ", got ", *sample);
  }
  run_scatter(check, context, {{features}, entries, output, reduce, true});
}

void scatter_backward(const Context& context, const std::optional<TensorView>& values,
                      const Links& links, const TensorView& grad_output,
                      const ScatterGradients& gradients, Reduction reduce) {
  Checker check("sparse.scatter_backward");
  const Argument incoming{"grad_output", grad_output};
  check_feature_rows(check, incoming, "[N, C]");
  check_reduction(check, reduce);
  const Links entries = check_links(check, links);
  const Index num_rows = grad_output.shape()[0];
  const Dims shape{links.rows.shape()[0], grad_output.shape()[1]};
  const bool has_winners = reduce == Reduction::kMax || reduce == Reduction::kMin;
  if (values) {
    check.input({"values", *values});
    check.like({"values", *values}, incoming, shape, "[M, C]");
  } else if (has_winners || gradients.weights) {
    check.fail("values must be given for a maximum, a minimum or the weights' gradient");
  }
  GatherCall call{.source = grad_output,
                  .links = entries,
                  .output = check.gradient("gradients.values", gradients.values, incoming, shape),
                  .partner = values,
                  .reduce = reduce};
  if (gradients.weights) {
    if (!links.weights) check.fail("weights must be given for their gradient");
    const auto dots = check.gradient("gradients.weights", gradients.weights,
                                     {"weights", *links.weights}, links.rows.shape());
    if (dots) call.dots = as_entries(*dots);
  }
  if (reduce != Reduction::kSum) check_scatter_limits(check, entries, num_rows);
  check_entries(check, context, entries, num_rows);
  Dispatcher dispatcher(check, context);
  if (!call.output && !call.dots) return;

  std::optional<ScatterCall> tally;
  std::optional<Scratch<Row>> on_host;
  if (reduce != Reduction::kSum && !grad_output.empty()) {
    const Dims tallies{num_rows, has_winners ? shape[1] : 1};
    const Index count = element_count(tallies);
    Row* const data = check.on_gpu() ? dispatcher.queue().scratch<Row>(count)
                                     : on_host.emplace(context, count).data();
    // Counting reads no values.
    tally = {{values.value_or(grad_output)},
             entries,
             {data, tallies, contiguous_strides(tallies), check.device()},
             reduce};
    call.tallies = tally->output;
  }
  const std::optional<GatherCall> share(call);
  check.on_gpu() ? dispatcher.run_all(Step{kCudaScatter, tally}, Step{kCudaGather, share})
                 : dispatcher.run_all(Step{kCpuScatter, tally}, Step{kCpuGather, share});
}

}  // namespace gatherops::sparse
