#pragma once

#include "cuda/register_tile.h"

namespace gatherops::attend {

/// The online softmax of a lane's rows of Scores, a RegisterTile.
template <class Scores>
struct OnlineSoftmax {
  using RowVector = Scores::RowVector;

  GATHEROPS_DEVICE OnlineSoftmax() {
    GATHEROPS_UNROLL
    for (float& largest : row_max) largest = -cuda::kInfinity<float>;
  }

  /// Turns scores into weights, and returns what to multiply the earlier outputs by.
  GATHEROPS_DEVICE RowVector weigh(float to_exponent, Scores& scores) {
    const RowVector new_max = cuda::row_max(scores, row_max);
    RowVector origin = new_max;
    RowVector rescale = new_max;
    GATHEROPS_UNROLL
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      if (origin[i] == -cuda::kInfinity<float>) origin[i] = 0;
      rescale[i] = cuda::fast_exp2((row_max[i] - origin[i]) * to_exponent);
    }
    row_max = new_max;
    cuda::exp2(scores, origin, to_exponent);
    const RowVector tile_sum = cuda::row_sum(scores);
    GATHEROPS_UNROLL
    for (int i = 0; i < Scores::kLaneRows; ++i) row_sum[i] = row_sum[i] * rescale[i] + tile_sum[i];
    return rescale;
  }

  RowVector row_max;
  RowVector row_sum{};  ///< Of this lane's keys.
};

}  // namespace gatherops::attend
