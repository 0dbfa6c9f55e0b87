// Faults planted in a toy pipeline of Hopper's instructions, which the software GPU must notice.

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cuda/sm90/tile.h"
#include "device_vector.h"
#include "expect_noticed.h"

namespace gatherops::cuda::sm90 {
namespace {

enum class Fault : std::uint8_t {
  kNone,
  kEarlyRelease,
  kShortWait,
  kWrongDescriptor,
  kMissingHold,
  kMissingRelease,
  kMissingFence,
  kMissingProxyFence,
  kTouchedSums,
  kUnmatchedNamedBarrier
};

constexpr int kSide = 64;
constexpr int kSteps = 3;

struct Toy {
  const BFloat16* matrices;  ///< [kSteps, kSide, kSide]
  float* squares;            ///< Each matrix times its transpose.
};

struct ToyShared {
  PanelTile<kSide, kSide> tile;
  Ring<1> ring;
};

template <Fault kFault>
__device__ void produce_toy(const Toy& toy, ToyShared& shared) {
  Cursor<1> cursor;
  for (Index step = 0; step < kSteps; ++step) {
    cursor.wait_empty(shared.ring);
    const BFloat16* const row = toy.matrices + (step * kSide + found_row() % kSide) * kSide;
    gather(shared.tile, reinterpret_cast<RowAddress>(row), kSide);
    if (kFault != Fault::kMissingHold) {
      shared.ring.publish(0);
    } else if (lane_index() == 0) {
      arrive(shared.ring.full[0]);
    }
  }
  cursor.drain(shared.ring);
  signal_threads(kFault == Fault::kUnmatchedNamedBarrier ? 2 : 1, 2 * kGroupThreads);
}

template <Fault kFault>
__device__ void consume_toy(const Toy& toy, ToyShared& shared) {
  Cursor<1> cursor;
  Sums<kSide> sums{};
  for (int step = 0; step < kSteps; ++step) {
    cursor.wait_full(shared.ring);
    if (kFault != Fault::kMissingProxyFence) show_copies_to_products();
    if (kFault != Fault::kMissingFence) open_products();
    for (int c = 0; c < kSide; c += 16) {
      const std::uint64_t a = shared.tile.descriptor(shared.tile.place(0), 0, c);
      Descriptor b = Descriptor::from_bits(a);
      if (kFault == Fault::kWrongDescriptor) b.stride /= 2;
      multiply_rows<BFloat16, kSide>(sums.fragments[0].data(), a, b.bits(), c > 0);
    }
    close_products();
    if (kFault == Fault::kEarlyRelease) shared.ring.release(0);
    if (kFault == Fault::kTouchedSums) sums(0, 0) = 0;
    kFault == Fault::kShortWait ? finish_products<1>() : finish_products<0>();
    pin(sums);
    sums.for_each([&](int i, int j) {
      toy.squares[(step * kSide + lane_row(i)) * kSide + sums.column_of(j)] = sums(i, j);
    });
    finish_products<0>();
    if (kFault != Fault::kEarlyRelease && kFault != Fault::kMissingRelease) shared.ring.release(0);
  }
  sync_threads(1, 2 * kGroupThreads);
}

template <Fault kFault>
__global__ void toy_kernel(Toy toy) {
  auto& shared = *reinterpret_cast<ToyShared*>(tile_memory());
  if (thread_index() == 0) shared.ring.init(1);
  sync_block();
  thread_index() < kGroupThreads ? produce_toy<kFault>(toy, shared)
                                 : consume_toy<kFault>(toy, shared);
}

float element(int row, int column) {
  return static_cast<float>((row * row + 3 * column * row + column) % 11 - 5);
}

/// Ends the process if a result is wrong.
template <Fault kFault>
void run_toy() {
  constexpr int kCount = kSteps * kSide * kSide;
  std::vector<BFloat16> matrices(kCount);
  for (int i = 0; i < kCount; ++i)
    matrices[i].bits = std::bit_cast<std::uint32_t>(element(i / kSide, i % kSide)) >> 16;
  const Toy toy{to_device(matrices), to_device(std::vector<float>(kCount))};
  toy_kernel<kFault><<<1, 2 * kGroupThreads, sizeof(ToyShared)>>>(toy);
  const std::vector<float> squares = to_host(toy.squares, kCount);
  for (int i = 0; i < kCount; ++i) {
    const int row = i / kSide;
    const int other = row / kSide * kSide + i % kSide;
    float expected = 0;
    for (int k = 0; k < kSide; ++k) expected += element(row, k) * element(other, k);
    if (squares[i] == expected) continue;
    std::fputs("a wrong result\n", stderr);
    std::exit(1);
  }
}

TEST(PipelineMistakes, ASoundPipelinePasses) {
  EXPECT_EXIT((run_toy<Fault::kNone>(), std::exit(0)), testing::ExitedWithCode(0), "");
}

TEST(PipelineMistakes, AreNoticed) {
  expect_noticed("changed under the wgmma|a race in shared", run_toy<Fault::kEarlyRelease>);
  expect_noticed("a wrong result", run_toy<Fault::kShortWait>);
  expect_noticed("a wrong result", run_toy<Fault::kWrongDescriptor>);
  expect_noticed("a wrong result", run_toy<Fault::kMissingHold>);
  expect_noticed("before any wgmma.fence", run_toy<Fault::kMissingFence>);
  expect_noticed("no fence.proxy.async", run_toy<Fault::kMissingProxyFence>);
  expect_noticed("a wrong result", run_toy<Fault::kTouchedSums>);
  expect_noticed("a deadlock", run_toy<Fault::kMissingRelease>);
  expect_noticed("a deadlock", run_toy<Fault::kUnmatchedNamedBarrier>);
}

}  // namespace
}  // namespace gatherops::cuda::sm90
