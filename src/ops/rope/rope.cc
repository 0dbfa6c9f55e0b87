// The front end of rope and apply_rope: checks the arguments, and hands them to a chooser.

#include "gatherops/rope.h"

#include <utility>

#include "core/element.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "ops/rope/cpu/choose.h"
#include "ops/rope/cuda/choose.h"

namespace gatherops {
namespace rotary {
namespace {

bool is_in_place(const Rotation& rotation) {
  const auto& [input, output] = rotation;
  return output.data() == input.data() && output.dtype() == input.dtype() &&
         output.shape() == input.shape() && output.strides() == input.strides() &&
         output.device() == input.device();
}

void check_heads(Checker& check, std::string_view name, std::string_view output_name,
                 const Rotation& rotation) {
  const Argument input{name, rotation.input};
  const TensorView output = rotation.output;
  if (is_in_place(rotation)) {
    check.output(input);
  } else {
    check.input(input);
    check.output({output_name, output});
    check.like({output_name, output}, input, input.view.shape(), "that of its input");
  }
  check.floating(input);
  if (input.view.rank() < 2)
    check.fail(name, " must have shape [..., heads, D], got ", input.view.shape());
}

void check_q_and_k(Checker& check, const Rotation& q, const std::optional<Rotation>& k) {
  check_heads(check, "q", "q's output", q);
  if (!k) return;
  check_heads(check, "k", "k's output", *k);
  check.same_dtype({"k", k->input}, {"q", q.input});
  Dims expected = q.input.shape();
  expected[expected.size() - 2] = k->input.shape()[k->input.rank() - 2];
  check.shape({"k", k->input}, expected, "[..., Hkv, D], like q,");
}

void check_angles(Checker& check, const Argument& angles, const TensorView& q) {
  check.input(angles);
  // A float32 table serves float64 data too, as rope_table makes no other for Python.
  if (angles.view.dtype() != DType::kFloat32) check.same_or_float32(angles, {"q", q});
}

void check_rotary_dim(const Checker& check, std::string_view name, Index rotary_dim,
                      const TensorView& q) {
  const Index channels = q.shape()[q.rank() - 1];
  if (rotary_dim % 2 != 0 || rotary_dim > channels) {
    check.fail(name, " must give an even rotary dimension of at most the head size, ", channels,
               ", got ", rotary_dim);
  }
}

/// A copy, so that no later change to the tensor can lead a kernel outside the table.
std::vector<Index> read_positions(const Checker& check, const TensorView& positions, Index limit) {
  std::vector<Index> rows = load_indices(positions);
  for (Index token = 0; token < std::ssize(rows); ++token) {
    if (rows[token] < 0 || rows[token] >= limit) {
      check.fail("positions must lie within the table's ", limit, " rows, got ", rows[token],
                 " for token ", token);
    }
  }
  return rows;
}

Heads heads_of(const Rotation& rotation) {
  return {TokenRows(rotation.input), MutableTokenRows(rotation.output), is_in_place(rotation)};
}

void run(const Checker& check, const Context& context, const Call& call) {
  Dispatcher dispatcher(check, context);
  if (call.q.input.empty() && (!call.k || call.k->input.empty())) return;
  std::optional<std::vector<Index>> positions;
  if (call.positions && check.reads_indices(context)) {
    positions = read_positions(check, cuda::on_host(context, *call.positions), call.cos.shape()[0]);
  }
  if (check.on_gpu()) return dispatcher.run(kCudaRope, call);
  const Problem problem{.tokens = element_count(without_last(call.q.input.shape(), 2)),
                        .pairs = call.pairs,
                        .q = heads_of(call.q),
                        .k = call.k ? std::optional(heads_of(*call.k)) : std::nullopt,
                        .cos = TokenRows(call.cos, 0),
                        .sin = TokenRows(call.sin, 0),
                        .positions = std::move(positions),
                        .options = call.options};
  dispatcher.run(kCpuRope, problem);
}

}  // namespace
}  // namespace rotary

void rope(const Context& context, const Rotation& q, const std::optional<Rotation>& k,
          const TensorView& positions, const TensorView& table, const RopeOptions& options) {
  Checker check("rope");
  rotary::check_q_and_k(check, q, k);
  rotary::check_angles(check, {"table", table}, q.input);
  check.rank({"table", table}, 2, "[positions, rotary_dim]");
  rotary::check_rotary_dim(check, "table", table.shape()[1], q.input);
  if (options.per_channel) check.fail("per_channel must be left to apply_rope, got true");
  check.input({"positions", positions});
  check.index({"positions", positions});

  const Index pairs = table.shape()[1] / 2;
  const auto half = [&](Index first) {
    const Index offset = table.empty() ? 0 : first * table.strides()[1] * size_of(table.dtype());
    return TensorView(static_cast<const std::byte*>(table.data()) + offset, table.dtype(),
                      {table.shape()[0], pairs}, table.strides(), table.device());
  };
  const Dims leading = without_last(q.input.shape(), 2);
  rotary::run(
      check, context,
      {q, k, half(0), half(pairs),
       check.broadcast({"positions", positions}, leading, "q's leading axes"), pairs, options});
}

void apply_rope(const Context& context, const Rotation& q, const std::optional<Rotation>& k,
                const TensorView& cos, const TensorView& sin, const RopeOptions& options) {
  Checker check("apply_rope");
  rotary::check_q_and_k(check, q, k);
  rotary::check_angles(check, {"cos", cos}, q.input);
  rotary::check_angles(check, {"sin", sin}, q.input);
  if (cos.rank() == 0) check.fail("cos must have shape [..., rotary_dim / 2], got []");
  check.shape({"sin", sin}, cos.shape(), "that of cos");
  const Index columns = cos.shape()[cos.rank() - 1];
  const Index rotary_dim = options.per_channel ? columns : 2 * columns;
  rotary::check_rotary_dim(check, "cos", rotary_dim, q.input);

  const Dims each = with_last(without_last(q.input.shape(), 2), columns);
  constexpr std::string_view kAxes = "[q's leading axes, pairs]";
  rotary::run(check, context,
              {q, k, check.broadcast({"cos", cos}, each, kAxes),
               check.broadcast({"sin", sin}, each, kAxes), std::nullopt, rotary_dim / 2, options});
}

}  // namespace gatherops
