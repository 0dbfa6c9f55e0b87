#include <algorithm>
#include <string_view>

#include "core/text.h"
#include "cuda/queue.h"
#include "cuda/sm90/probe.h"
#include "cuda/sm90/tile.h"

namespace gatherops::cuda::sm90 {
namespace {

constexpr int kProbeBytes = 96 << 10;
constexpr int kProducts = 4;

/// Whole numbers from -8 to 7, so that both types and the sums are exact.
constexpr float number(unsigned i) {
  return static_cast<float>((i * i * 40503 + i) * 2654435761U >> 28) - 8;
}
constexpr float weight_at(int row, int k) { return number(100'000 + 64 * row + k); }
constexpr float first_sum_at(int row, int column) { return number(200'000 + 128 * row + column); }

struct Trial {
  std::array<Descriptor, kProducts> a;  ///< Counted from the start of shared memory.
  std::array<Descriptor, kProducts> b;
  float* sums;  ///< [64, kN]
};

template <class T, int kN, bool kFromRegisters>
__global__ void products_kernel(const __grid_constant__ Trial trial) {
  auto* const words = reinterpret_cast<std::uint32_t*>(tile_memory());
  for (int i = thread_index(); i < kProbeBytes / 4; i += kGroupThreads)
    words[i] = narrow_pair<T>(number(2 * i), number(2 * i + 1));
  const auto row_of = [](int i) { return warp_index() * 16 + Sums<kN>::row_of(i); };
  Sums<16 * kProducts> wide;
  wide.for_each([&](int i, int j) { wide(i, j) = weight_at(row_of(i), wide.column_of(j)); });
  Weights<T, 16 * kProducts> weights = to_operand<T>(wide);
  Sums<kN> sums;
  sums.for_each([&](int i, int j) { sums(i, j) = first_sum_at(row_of(i), sums.column_of(j)); });
  sync_block();
  show_copies_to_products();

  const unsigned base = shared_address(words) / 16;
  pin(weights);
  pin(sums);
  open_products();
  GATHEROPS_UNROLL
  for (int k = 0; k < kProducts; ++k) {
    const std::uint64_t b = trial.b[k].bits() + base;
    if constexpr (kFromRegisters) {
      add_weighted_rows<T, kN>(sums.fragments[0].data(), weights.blocks[k][0], b);
    } else {
      multiply_rows<T, kN>(sums.fragments[0].data(), trial.a[k].bits() + base, b, k > 0);
    }
  }
  close_products();
  finish_products<0>();
  pin(weights);
  pin(sums);
  sums.for_each([&](int i, int j) { trial.sums[row_of(i) * kN + sums.column_of(j)] = sums(i, j); });
}

float expected_sum(const Trial& trial, bool from_registers, int row, int column) {
  const auto shared = [](const Descriptor& of, int i, int j) {
    return number(of.address_of(i, j) / 2);
  };
  float sum = from_registers ? first_sum_at(row, column) : 0;
  for (int n = 0; n < kProducts; ++n) {
    for (int k = 0; k < 16; ++k) {
      sum += from_registers ? weight_at(row, 16 * n + k) * shared(trial.b[n], k, column)
                            : shared(trial.a[n], row, k) * shared(trial.b[n], column, k);
    }
  }
  return sum;
}

template <class T, int kN, bool kFromRegisters>
void try_products(Queue& queue, unsigned leading, unsigned stride,
                  std::vector<std::string>& differences) {
  // Products of rows advance within a row, and then to the next panel; the others by 16 rows.
  constexpr std::array<unsigned, kProducts> kAlongRows{0, 32, 96, 16384 + 64};
  std::vector<float> sums(std::size_t{kConsumerRows} * kN);
  Trial trial{.a = {}, .b = {}, .sums = queue.scratch<float>(std::ssize(sums))};
  for (unsigned k = 0; k < kProducts; ++k) {
    trial.a[k] = {8192 + kAlongRows[k], leading, stride};
    trial.b[k] = {33792 + (kFromRegisters ? k * 2 * stride : kAlongRows[k]), leading, stride};
  }
  queue.launch(products_kernel<T, kN, kFromRegisters>, {1, kGroupThreads, kProbeBytes}, trial);
  copy_and_wait(sums.data(), trial.sums, sums.size() * sizeof(float), nullptr);
  for (int i = 0; i < std::ssize(sums); ++i) {
    const float expected = expected_sum(trial, kFromRegisters, i / kN, i % kN);
    if (sums[i] == expected) continue;
    differences.push_back(concat(kFromRegisters ? "add_weighted_rows" : "multiply_rows", " of ",
                                 std::is_same_v<T, Half> ? "float16" : "bfloat16", " with n=", kN,
                                 " leading=", leading, " stride=", stride, ": sum (", i / kN, ", ",
                                 i % kN, ") is ", sums[i], ", expected ", expected));
    return;
  }
}

template <class T>
void try_type(Queue& queue, std::vector<std::string>& differences) {
  try_products<T, 128, false>(queue, 16384, 1024, differences);
  try_products<T, 64, false>(queue, 8192, 1024, differences);
  try_products<T, 128, true>(queue, 16384, 1024, differences);
  try_products<T, 128, true>(queue, 8192, 1024, differences);
  try_products<T, 64, true>(queue, 16384, 1024, differences);
  // Offsets that no kernel uses, to tell the two fields apart.
  try_products<T, 128, false>(queue, 5120, 2048, differences);
  try_products<T, 128, true>(queue, 21504, 2048, differences);
}

/// For a barrier of two arrivals: the parity that has passed after it is initialised, and after
/// three arrivals, a hold for a copy, and two more arrivals.
constexpr std::string_view kPassedParities = "1100011";

__global__ void barrier_kernel(char* const passed) {
  if (thread_index() > 0) return;
  auto& barrier = *reinterpret_cast<Barrier*>(tile_memory());
  for (int event = 0; event < 7; ++event) {
    if (event == 0) {
      init_barrier(barrier, 2);
    } else if (event == 4) {
      start_copy(tile_memory() + 16, passed + 16, true);
      hold_for_copies(barrier);
    } else {
      arrive(barrier);
    }
    // The copy may take a while to land. Each look at a phase that has not ended waits a little.
    const int expected = event < 2 || event > 4 ? 1 : 0;
    for (int look = 0; look < 10'000 && !has_passed(barrier, expected);) ++look;
    passed[event] = has_passed(barrier, expected) ? static_cast<char>('0' + expected) : '?';
  }
}

}  // namespace

std::vector<std::string> probe() {
  const Context context;
  Queue queue(context, {.type = DeviceType::kCuda});
  std::vector<std::string> differences;
  try_type<BFloat16>(queue, differences);
  try_type<Half>(queue, differences);

  char* const passed = queue.zeros<char>(32);
  queue.launch(barrier_kernel, {1, kWarp, 32}, passed);
  std::string found(kPassedParities.size(), ' ');
  copy_and_wait(found.data(), passed, found.size(), nullptr);
  if (found != kPassedParities)
    differences.push_back(concat("an mbarrier passed ", found, ", expected ", kPassedParities));
  return differences;
}

}  // namespace gatherops::cuda::sm90
