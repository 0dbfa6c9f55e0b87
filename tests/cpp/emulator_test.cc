// Faults planted in toy kernels, which the emulator must catch.

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "cuda/numbers.h"
#include "cuda/queue.h"

namespace gatherops::cuda {
namespace {

constexpr int kThreads = 64;
constexpr Grid kGrid{.blocks = 1, .threads = kThreads, .shared_bytes = kThreads * sizeof(float)};

float* shared_floats() { return reinterpret_cast<float*>(shared_memory()); }

/// What goes wrong in any thread order, for a kernel that should write 63 - i at place i.
std::string complaint_about(void (*kernel)(float*), const Grid& grid = kGrid) {
  using enum emulator::Order;
  for (const emulator::Order order : {kAscending, kDescending, kShuffled}) {
    emulator::set_order(order);
    const Context context;
    Queue queue(context, {.type = DeviceType::kCuda});
    auto* const output = queue.scratch<float>(kThreads);
    try {
      queue.launch(kernel, grid, output);
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    for (int i = 0; i < kThreads; ++i) {
      if (output[i] != static_cast<float>(kThreads - 1 - i)) return "a wrong result";
    }
  }
  return "";
}

testing::AssertionResult catches(std::string_view text, void (*kernel)(float*),
                                 const Grid& grid = kGrid) {
  const std::string complaint = complaint_about(kernel, grid);
  return testing::AssertionResult(complaint.find(text) != std::string::npos) << complaint;
}

void reverse(float* output) {
  shared_floats()[thread_index()] = static_cast<float>(thread_index());
  sync_block();
  output[thread_index()] = shuffle_xor(shared_floats()[thread_index() ^ 32], 31);
}

TEST(Emulator, PassesASoundKernel) { EXPECT_EQ(complaint_about(reverse), ""); }

TEST(Emulator, CatchesAMissingBarrier) {
  EXPECT_TRUE(catches("a wrong result", [](float* output) {
    shared_floats()[thread_index()] = static_cast<float>(thread_index());
    sync_warp();
    output[thread_index()] = shared_floats()[kThreads - 1 - thread_index()];
  }));
}

TEST(Emulator, CatchesAMissingBarrierThatAscendingOrderHides) {
  EXPECT_TRUE(catches("a wrong result", [](float* output) {
    if (thread_index() == 0) shared_floats()[0] = kThreads - 1;
    output[thread_index()] = shared_floats()[0] - static_cast<float>(thread_index());
  }));
}

TEST(Emulator, CatchesABarrierThatSomeThreadsSkip) {
  EXPECT_TRUE(catches("never reach", [](float* /*output*/) {
    if (thread_index() < 32) sync_block();
  }));
}

void overrun_global(float* output) { output[thread_index() + 1] = 0; }
void overrun_shared(float* /*output*/) { shared_floats()[thread_index() + 1] = 0; }

TEST(Emulator, CatchesOverruns) {
#ifdef __SANITIZE_ADDRESS__
  EXPECT_DEATH(complaint_about(overrun_global), "AddressSanitizer");
  EXPECT_DEATH(complaint_about(overrun_shared), "AddressSanitizer");
#else
  EXPECT_TRUE(catches("overrun of global memory", overrun_global));
  EXPECT_TRUE(catches("overrun of shared memory", overrun_shared));
#endif
}

TEST(Emulator, CatchesAMisalignedVectorLoad) {
  EXPECT_TRUE(catches("misaligned", [](float* output) { load16(output + 2); }));
}

void shuffle_in_two_branches(float* /*output*/) {
  if (thread_index() % 2 == 0) {
    shuffle(1, 0);
  } else {
    shuffle(2, 0);
  }
}

TEST(Emulator, CatchesADivergentShuffle) {
  EXPECT_TRUE(catches("divergent", [](float* /*output*/) {
    if (thread_index() % 2 == 0) shuffle(1, 0);
  }));
  EXPECT_TRUE(catches("divergent", shuffle_in_two_branches));
}

TEST(Emulator, CatchesAnIllegalLaunch) {
  EXPECT_TRUE(catches("illegal launch", reverse, {.blocks = 1, .threads = 2048}));
  EXPECT_TRUE(catches("illegal launch", reverse, {.blocks = Index{1} << 31, .threads = 32}));
  EXPECT_TRUE(
      catches("illegal launch", reverse, {.blocks = 1, .threads = 32, .shared_bytes = 100 << 10}));
}

}  // namespace
}  // namespace gatherops::cuda
