#pragma once

#include "cuda/chooser.h"
#include "ops/sparse/conv/call.h"

namespace gatherops::sparse {

extern const cuda::Chooser<TileCall, Tensor> kCudaTiles;
extern const cuda::Chooser<ConvCall> kCudaConv;
extern const cuda::Chooser<WeightGradientCall> kCudaWeightGradient;
extern const cuda::Chooser<ConvCall> kCudaDepthwise;
extern const cuda::Chooser<WeightGradientCall> kCudaDepthwiseGradient;
extern const cuda::Chooser<BiasGradientCall> kCudaBiasGradient;

/// For a convolution whose map holds no tiles. `to` has room for Tiles::size.
void write_tiles(cuda::Queue& queue, const TileCall& call, Row* to);

}  // namespace gatherops::sparse
