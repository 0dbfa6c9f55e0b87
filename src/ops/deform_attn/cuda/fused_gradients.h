#pragma once

// The chain rule of fused_deform_attn. The backward kernel notes each point's share, and two small
// kernels then take the sums that cross points: the softmax's, and those of the reference points.

#include "ops/deform_attn/cuda/sampling.h"

namespace gatherops::deform {

/// Null where the gradient is not wanted.
struct FusedParts {
  void* by_weight = nullptr;     ///< [B, Q, M, K, 2]: the weight, and its gradient.
  void* by_reference = nullptr;  ///< [B, Q, M, K, reference_size]
};

template <class Real>
FusedParts new_fused_parts(Queue& queue, const Sampling& s, const BackwardCall& call) {
  const auto room = [&](bool wanted, Index size) {
    return wanted ? queue.scratch<Real>(s.rows * s.points * size) : nullptr;
  };
  return {room(s.fused() && call.gradients.attention_weights, 2),
          room(call.grad_references.has_value(), s.reference_size)};
}

/// Takes the gradient of a point's position in pixels, and returns that of its offset.
template <class Real>
GATHEROPS_DEVICE std::array<Real, 2> note_fused_point(const Sampling& s, const FusedParts& parts,
                                                      const Place& place, int point,
                                                      const Sample<Real>& sample,
                                                      const LevelEntry* levels, bool reads,
                                                      Real by_weight,
                                                      std::array<Real, 2> by_pixel) {
  const Index at =
      ((place.sample * s.queries + place.query) * s.heads + place.head) * s.points + point;
  if (auto* const to = static_cast<Real*>(parts.by_weight)) {
    to[2 * at] = sample.weight;
    to[2 * at + 1] = by_weight;
  }
  GATHEROPS_UNROLL
  for (int axis = 0; axis < 2; ++axis) {
    const int size = axis == 0 ? levels[sample.level].width : levels[sample.level].height;
    if (auto* const all = static_cast<Real*>(parts.by_reference)) {
      Real* const to = all + at * s.reference_size + axis;
      to[0] = by_pixel[axis] * static_cast<Real>(size);
      if (s.reference_size == 4) {
        const View<6>& offsets = s.locations.view;
        const Index element =
            place.offset(s.locations, sample.level, point) + axis * offsets.step();
        to[2] = reads ? to[0] * box_share<Real>(s, levels, sample.level) *
                            load_number<Real>(offsets.data, offsets.dtype, element)
                      : 0;
      }
    }
    if (reads)
      by_pixel[axis] *= pixels_per_offset<Real>(s, place, levels, sample.level, axis, size);
  }
  return by_pixel;
}

template <class Real>
void write_logit_gradients(const Queue& queue, const Sampling& s, const Real* parts,
                           const PointView& to) {
  const Index queries = s.queries;
  const Index heads = s.heads;
  const int points = s.points;
  for_each(queue, s.rows, [=] __device__(Index row) {
    const Real* const own = parts + 2 * row * points;
    Real mean = 0;
    for (Index i = 0; i < points; ++i) mean += own[2 * i] * own[2 * i + 1];
    for (Index i = 0; i < points; ++i) {
      const Index at =
          to.offset(row / heads / queries, row / heads % queries, row % heads, static_cast<int>(i));
      store_number(to.view.data, to.view.dtype, at, own[2 * i] * (own[2 * i + 1] - mean));
    }
  });
}

template <class Real>
void write_reference_gradients(const Queue& queue, const Sampling& s, const Real* parts,
                               const MutableTensorView& gradient) {
  const View<4> to = gradient;
  const Table point_ends = s.point_ends;
  const Index queries = s.queries;
  const Index points = s.points;
  const Index heads = points > 0 ? s.heads : 0;
  const Index levels = gradient.shape()[2];
  const Index size = s.reference_size;
  for_each(queue, element_count(gradient.shape()), [=] __device__(Index i) {
    const auto level = static_cast<int>(i / size % levels);
    const Index token = i / size / levels;
    const Index begin = level > 0 ? point_ends.at(level - 1) : 0;
    const Index end = levels > 1 ? point_ends.at(level) : points;
    double sum = 0;
    for (Index row = token * heads; row < (token + 1) * heads; ++row) {
      for (Index point = begin; point < end; ++point) {
        sum += parts[(row * points + point) * size + i % size];
      }
    }
    to.set(sum, token / queries, token % queries, level, i % size);
  });
}

template <class Real>
void finish_fused_gradients(const Queue& queue, const Sampling& s, const FusedParts& parts,
                            const BackwardCall& call) {
  if (parts.by_weight != nullptr) {
    write_logit_gradients(queue, s, static_cast<const Real*>(parts.by_weight),
                          PointView(call.gradients.attention_weights, false));
  }
  if (call.grad_references) {
    write_reference_gradients(queue, s, static_cast<const Real*>(parts.by_reference),
                              *call.grad_references);
  }
}

}  // namespace gatherops::deform
