// The front end of rope and apply_rope: checks the arguments, builds a Problem and picks the back
// end.

#include "gatherops/rope.h"

#include <utility>

#include "core/checker.h"
#include "core/element.h"
#include "core/views.h"
#include "ops/rope/problem.h"

namespace gatherops {
namespace rotary {
namespace {

Heads check_heads(Checker& check, std::string_view name, std::string_view output_name,
                  const Rotation& rotation) {
  const Argument input{name, rotation.input};
  const TensorView output = rotation.output;
  const bool in_place =
      output.data() == input.view.data() && output.dtype() == input.view.dtype() &&
      output.shape() == input.view.shape() && output.strides() == input.view.strides() &&
      output.device() == input.view.device();
  if (in_place) {
    check.output(input);
  } else {
    check.input(input);
    check.output({output_name, output});
    check.same_dtype({output_name, output}, input);
    check.shape({output_name, output}, input.view.shape(), "that of its input");
  }
  check.floating(input);
  if (input.view.rank() < 2)
    check.fail(name, " must have shape [..., heads, D], got ", input.view.shape());
  return {.input = TokenRows(input.view),
          .output = MutableTokenRows(rotation.output),
          .in_place = in_place};
}

std::optional<Heads> check_k(Checker& check, const Rotation& q, const std::optional<Rotation>& k) {
  if (!k) return std::nullopt;
  Heads heads = check_heads(check, "k", "k's output", *k);
  check.same_dtype({"k", k->input}, {"q", q.input});
  Dims expected = q.input.shape();
  expected[expected.size() - 2] = heads.input.rows();
  check.shape({"k", k->input}, expected, "[..., Hkv, D], like q,");
  return heads;
}

void check_angles(Checker& check, const Argument& angles, const TensorView& q) {
  check.input(angles);
  // A float32 table serves float64 data too, as rope_table makes no other for Python.
  if (angles.view.dtype() != DType::kFloat32) check.same_or_float32(angles, {"q", q});
}

void check_rotary_dim(const Checker& check, std::string_view name, Index rotary_dim,
                      const Heads& q) {
  if (rotary_dim % 2 != 0 || rotary_dim > q.input.columns()) {
    check.fail(name, " must give an even rotary dimension of at most the head size, ",
               q.input.columns(), ", got ", rotary_dim);
  }
}

/// A copy, so that no later change to the tensor can lead a kernel outside the table.
std::vector<Index> read_positions(Checker& check, const TensorView& positions, const Dims& leading,
                                  Index limit) {
  check.input({"positions", positions});
  check.index({"positions", positions});
  const TensorView each = check.broadcast({"positions", positions}, leading, "q's leading axes");
  std::vector<Index> rows(element_count(leading));
  for (Index token = 0; token < std::ssize(rows); ++token) {
    rows[token] = load_index(each, leading_offset(each, each.rank(), token));
    if (rows[token] < 0 || rows[token] >= limit) {
      check.fail("positions must lie within the table's ", limit, " rows, got ", rows[token],
                 " for token ", token);
    }
  }
  return rows;
}

void run(const Checker& check, const Context& context, const Problem& problem) {
  const CpuBackend backend = check.cpu_backend(context);
  if (problem.elements() == 0) return;
  if (backend == CpuBackend::kReference || problem.q.input.dtype() == DType::kFloat64 ||
      problem.pairs == 0) {
    reference(context, problem);
  } else {
    cpu(backend, context, problem);
  }
}

}  // namespace
}  // namespace rotary

void rope(const Context& context, const Rotation& q, const std::optional<Rotation>& k,
          const TensorView& positions, const TensorView& table, const RopeOptions& options) {
  Checker check("rope");
  rotary::Heads q_heads = rotary::check_heads(check, "q", "q's output", q);
  std::optional<rotary::Heads> k_heads = rotary::check_k(check, q, k);
  rotary::check_angles(check, {"table", table}, q.input);
  check.rank({"table", table}, 2, "[positions, rotary_dim]");
  rotary::check_rotary_dim(check, "table", table.shape()[1], q_heads);
  if (options.per_channel) check.fail("per_channel must be left to apply_rope, got true");

  const Dims leading = without_last(q.input.shape(), 2);
  const Index pairs = table.shape()[1] / 2;
  const auto half = [&](Index first) {
    const Index offset = table.empty() ? 0 : first * table.strides()[1] * size_of(table.dtype());
    return TokenRows({static_cast<const std::byte*>(table.data()) + offset,
                      table.dtype(),
                      {table.shape()[0], pairs},
                      table.strides()},
                     0);
  };
  rotary::run(check, context,
              {.tokens = element_count(leading),
               .pairs = pairs,
               .q = std::move(q_heads),
               .k = std::move(k_heads),
               .cos = half(0),
               .sin = half(pairs),
               .positions = rotary::read_positions(check, positions, leading, table.shape()[0]),
               .options = options});
}

void apply_rope(const Context& context, const Rotation& q, const std::optional<Rotation>& k,
                const TensorView& cos, const TensorView& sin, const RopeOptions& options) {
  Checker check("apply_rope");
  rotary::Heads q_heads = rotary::check_heads(check, "q", "q's output", q);
  std::optional<rotary::Heads> k_heads = rotary::check_k(check, q, k);
  rotary::check_angles(check, {"cos", cos}, q.input);
  rotary::check_angles(check, {"sin", sin}, q.input);
  if (cos.rank() == 0) check.fail("cos must have shape [..., rotary_dim / 2], got []");
  check.shape({"sin", sin}, cos.shape(), "that of cos");
  const Index columns = cos.shape()[cos.rank() - 1];
  const Index rotary_dim = options.per_channel ? columns : 2 * columns;
  rotary::check_rotary_dim(check, "cos", rotary_dim, q_heads);

  const Dims leading = without_last(q.input.shape(), 2);
  const auto for_each_token = [&](const Argument& angles) {
    return TokenRows(
        check.broadcast(angles, with_last(leading, columns), "[q's leading axes, pairs]"), 0);
  };
  rotary::run(check, context,
              {.tokens = element_count(leading),
               .pairs = rotary_dim / 2,
               .q = std::move(q_heads),
               .k = std::move(k_heads),
               .cos = for_each_token({"cos", cos}),
               .sin = for_each_token({"sin", sin}),
               .positions = std::nullopt,
               .options = options});
}

}  // namespace gatherops
