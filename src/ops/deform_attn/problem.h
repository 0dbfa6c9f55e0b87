#pragma once

#include <optional>
#include <vector>

#include "core/arithmetic.h"
#include "core/head_rows.h"
#include "gatherops/context.h"
#include "gatherops/deform_attn.h"

namespace gatherops::deform {

struct Level {
  Index height;
  Index width;
  Index first_pixel;  ///< In S.
  Index first_point;  ///< In K.
  Index points;

  [[nodiscard]] Index area() const { return height * width; }
};

/// Checked inputs: all that a kernel sees.
struct Problem {
  Index batch;     ///< B
  Index pixels;    ///< S
  Index heads;     ///< M
  Index channels;  ///< D
  Index queries;   ///< Q
  Index points;    ///< K, of all levels together
  std::vector<Level> levels;
  SamplingMode mode;
  HeadRows value;      ///< [B, S, M, D]
  HeadRows locations;  ///< [B, Q, M, 2K]
  HeadRows weights;    ///< [B, Q, M, K]

  /// B * M: each is independent of the others.
  [[nodiscard]] Index all_heads() const { return batch * heads; }

  [[nodiscard]] double multiply_adds() const {
    return 4.0 * static_cast<double>(all_heads() * queries * points) *
           static_cast<double>(channels);
  }
};

/// Shaped like the inputs.
struct Gradients {
  std::optional<MutableHeadRows> value;
  std::optional<MutableHeadRows> locations;
  std::optional<MutableHeadRows> weights;
};

// In all of these, `output` and `grad_output` are [B, Q, M, D].

void reference_forward(const Context& context, const Problem& problem,
                       const MutableHeadRows& output);
void reference_backward(const Context& context, const Problem& problem, const HeadRows& grad_output,
                        const Gradients& gradients);

/// Whether the vector kernels below can take the problem. The reference takes the rest.
bool fits_vector_kernels(const Problem& problem);

void cpu_forward(CpuBackend backend, const Context& context, const Problem& problem,
                 const MutableHeadRows& output);
void cpu_value_gradient(CpuBackend backend, const Context& context, const Problem& problem,
                        const HeadRows& grad_output, const MutableHeadRows& grad_value);
/// The location and weight gradients, whichever are present.
void cpu_point_gradients(CpuBackend backend, const Context& context, const Problem& problem,
                         const HeadRows& grad_output, const Gradients& gradients);

}  // namespace gatherops::deform
