// Faults planted in a toy pipeline of Hopper's instructions, which the emulator must catch.

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "cuda/queue.h"
#include "cuda/sm90/probe.h"
#include "cuda/sm90/tile.h"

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
  kTouchedSums,
  kUnmatchedNamedBarrier
};

constexpr int kSide = 64;
constexpr int kSteps = 3;

struct Toy {
  Fault fault;
  const BFloat16* matrices;  ///< [kSteps, kSide, kSide]
  float* squares;            ///< Each matrix times its transpose.
};

struct ToyShared {
  PanelTile<kSide, kSide> tile;
  Ring<1> ring;
};

void produce_toy(const Toy& toy, ToyShared& shared) {
  Cursor<1> cursor;
  for (Index step = 0; step < kSteps; ++step) {
    cursor.wait_empty(shared.ring);
    const BFloat16* const row = toy.matrices + (step * kSide + found_row() % kSide) * kSide;
    gather(shared.tile, reinterpret_cast<RowAddress>(row), kSide);
    if (toy.fault != Fault::kMissingHold) {
      shared.ring.publish(0);
    } else if (lane_index() == 0) {
      arrive(shared.ring.full[0]);
    }
  }
  cursor.drain(shared.ring);
  signal_threads(toy.fault == Fault::kUnmatchedNamedBarrier ? 2 : 1, 2 * kGroupThreads);
}

void consume_toy(const Toy& toy, ToyShared& shared) {
  Cursor<1> cursor;
  Sums<kSide> sums{};
  for (int step = 0; step < kSteps; ++step) {
    cursor.wait_full(shared.ring);
    if (toy.fault != Fault::kMissingFence) open_products();
    for (int c = 0; c < kSide; c += 16) {
      const std::uint64_t a = shared.tile.descriptor(shared.tile.place(0), 0, c);
      Descriptor b = Descriptor::from_bits(a);
      if (toy.fault == Fault::kWrongDescriptor) b.stride /= 2;
      multiply_rows<BFloat16, kSide>(sums.fragments[0].data(), a, b.bits(), c > 0);
    }
    close_products();
    if (toy.fault == Fault::kEarlyRelease) shared.ring.release(0);
    if (toy.fault == Fault::kTouchedSums) sums(0, 0) = 0;
    toy.fault == Fault::kShortWait ? finish_products<1>() : finish_products<0>();
    sums.for_each([&](int i, int j) {
      toy.squares[(step * kSide + lane_row(i)) * kSide + sums.column_of(j)] = sums(i, j);
    });
    finish_products<0>();
    if (toy.fault != Fault::kEarlyRelease && toy.fault != Fault::kMissingRelease)
      shared.ring.release(0);
  }
  sync_threads(1, 2 * kGroupThreads);
}

void toy_kernel(Toy toy) {
  auto& shared = *reinterpret_cast<ToyShared*>(tile_memory());
  if (thread_index() == 0) shared.ring.init(1);
  sync_block();
  thread_index() < kGroupThreads ? produce_toy(toy, shared) : consume_toy(toy, shared);
}

std::string complaint_in(emulator::Order order, Fault fault) {
  const auto element = [](int row, int column) {
    return static_cast<float>((row * row + 3 * column * row + column) % 11 - 5);
  };
  emulator::set_order(order);
  const Context context;
  Queue queue(context, {.type = DeviceType::kCuda});
  constexpr int kCount = kSteps * kSide * kSide;
  auto* const matrices = queue.scratch<BFloat16>(kCount);
  auto* const squares = queue.scratch<float>(kCount);
  for (int i = 0; i < kCount; ++i) matrices[i] = narrow<BFloat16>(element(i / kSide, i % kSide));
  try {
    queue.launch(toy_kernel, {1, 2 * kGroupThreads, sizeof(ToyShared)},
                 Toy{fault, matrices, squares});
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  for (int i = 0; i < kCount; ++i) {
    const int row = i / kSide;
    const int other = row / kSide * kSide + i % kSide;
    float expected = 0;
    for (int k = 0; k < kSide; ++k) expected += element(row, k) * element(other, k);
    if (squares[i] != expected) return "a wrong result";
  }
  return "nothing";
}

testing::AssertionResult always_reports(std::string_view text, Fault fault) {
  const emulator::OnHopper hopper;
  using enum emulator::Order;
  for (const emulator::Order order : {kAscending, kDescending}) {
    const std::string complaint = complaint_in(order, fault);
    if (complaint.find(text) == std::string::npos) return testing::AssertionFailure() << complaint;
  }
  return testing::AssertionSuccess();
}

TEST(EmulatedSm90, PassesASoundPipeline) { EXPECT_TRUE(always_reports("nothing", Fault::kNone)); }

TEST(EmulatedSm90, CatchesPlantedFaults) {
  EXPECT_TRUE(always_reports("an operand that changed", Fault::kEarlyRelease));
  EXPECT_TRUE(always_reports("a wrong result", Fault::kShortWait));
  EXPECT_TRUE(always_reports("a wrong result", Fault::kWrongDescriptor));
  EXPECT_TRUE(always_reports("a wrong result", Fault::kMissingHold));
  EXPECT_TRUE(always_reports("no fence", Fault::kMissingFence));
  EXPECT_TRUE(always_reports("sums that were written", Fault::kTouchedSums));
  EXPECT_TRUE(always_reports("a deadlock", Fault::kMissingRelease));
  EXPECT_TRUE(always_reports("a deadlock", Fault::kUnmatchedNamedBarrier));
}

TEST(EmulatedSm90, PassesTheProbeThatCardsRun) {
  const emulator::OnHopper hopper;
  EXPECT_EQ(probe(), std::vector<std::string>());
}

}  // namespace
}  // namespace gatherops::cuda::sm90
