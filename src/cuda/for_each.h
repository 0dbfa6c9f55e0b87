#pragma once

#include "cuda/numbers.h"
#include "cuda/queue.h"

namespace gatherops::cuda {

constexpr int kPlainThreads = 256;

/// The calling thread's number in a grid of kPlainThreads a block.
GATHEROPS_DEVICE Index global_thread() {
  return Index{block_index()} * kPlainThreads + thread_index();
}

inline Grid threads_for(Index count) { return {ceil_div(count, kPlainThreads), kPlainThreads}; }

template <class Body>
struct Each {
  Index count;
  Body body;
};

template <class Body>
__global__ void each_kernel(const __grid_constant__ Each<Body> each) {
  if (global_thread() < each.count) each.body(global_thread());
}

/// Runs `body(i)`, a `__device__` lambda, in a thread of its own for each i below `count`.
template <class Body>
void for_each(const Queue& queue, Index count, const Body& body) {
  queue.launch(each_kernel<Body>, threads_for(count), Each<Body>{count, body});
}

}  // namespace gatherops::cuda
