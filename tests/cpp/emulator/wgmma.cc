// wgmma, one warp's 16 rows at a time. A product reads its operands when it starts, and they must
// be the same when it is waited for. Until then, its sums read as NaN and must not be written.

#include <deque>
#include <map>

#include "cuda/sm90/descriptor.h"
#include "cuda/sm90/intrinsics.h"
#include "fragments.h"

namespace gatherops::emulator {
namespace {

using cuda::Words;
using cuda::sm90::Descriptor;

constexpr int kRows = 16;
constexpr int kDepth = 16;
constexpr int kMostColumns = 128;
constexpr std::uint32_t kInFlight = 0x7FC0F117;  // A NaN that no arithmetic gives.

template <int kHeight, int kWidth>
using Matrix = std::array<std::array<float, kWidth>, kHeight>;

/// 16 bytes of an operand, and where they were read.
struct Reading {
  const void* from;
  Words words;
};

struct SumsInFlight {
  std::array<std::array<float, 4>*, kLanes> registers{};
  int columns = 0;
  int last_group = 0;
  Matrix<kRows, kMostColumns> values{};

  /// Calls `body(a lane's register, its value)`.
  template <class Body>
  void for_each(const Body& body) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < columns / 2; ++i) {
        const Cell cell = sum_cell(lane, i % 4);
        body(registers[lane][i / 4][i % 4], values[cell.row][i / 4 * 8 + cell.column]);
      }
    }
  }
};

struct Warp {
  int block = 0;
  bool is_open = false;
  int closed_groups = 0;
  std::deque<std::vector<Reading>> groups{1};  ///< The last is not closed yet.
  std::map<const void*, SumsInFlight> sums;    ///< By lane 0's registers.
};

Warp& own_warp() {
  static std::array<Warp, 32> warps;
  Warp& warp = warps[position().thread / kLanes];
  if (warp.block != position().blocks_run) warp = {.block = position().blocks_run, .sums = {}};
  return warp;
}

std::array<float, 8> read_eight(const void* from, bool is_half, std::vector<Reading>& readings) {
  Words words;
  std::memcpy(words.data(), from, sizeof(words));
  readings.push_back({from, words});
  return is_half ? cuda::unpack<cuda::Half>(words) : cuda::unpack<cuda::BFloat16>(words);
}

/// Calls `take(row, column, value)` for a matrix in shared memory, from its `first_row` on.
template <class Take>
void read_shared(std::uint64_t bits, int first_row, Cell size, bool is_half,
                 std::vector<Reading>& readings, const Take& take) {
  const Descriptor descriptor = Descriptor::from_bits(bits);
  if (descriptor.bits() != bits) fail("a descriptor in a mode that is not modelled");
  const Position& place = position();
  for (int row = 0; row < size.row; ++row) {
    for (int column = 0; column < size.column; column += 8) {
      const unsigned at =
          descriptor.address_of(first_row + row, column) - cuda::kFirstSharedAddress;
      if (at >= place.shared_bytes) fail("a product's operand outside shared memory");
      const std::array<float, 8> values = read_eight(place.shared_memory + at, is_half, readings);
      for (int i = 0; i < 8; ++i) take(row, column + i, values[i]);
    }
  }
}

const ProductOperands& operands_of(const Lanes& lanes, int lane) {
  return *static_cast<const ProductOperands*>(lanes[lane]);
}

SumsInFlight& put_in_flight(const Lanes& lanes, Warp& warp) {
  const auto [found, is_new] = warp.sums.try_emplace(operands_of(lanes, 0).sums);
  SumsInFlight& sums = found->second;
  sums.last_group = warp.closed_groups;
  if (!is_new) return sums;
  sums.columns = operands_of(lanes, 0).columns;
  for (int lane = 0; lane < kLanes; ++lane) sums.registers[lane] = operands_of(lanes, lane).sums;
  sums.for_each([](float& own, float& value) {
    value = std::exchange(own, std::bit_cast<float>(kInFlight));
  });
  return sums;
}

}  // namespace

void open_products(const Lanes& /*lanes*/) {
  if (card.architecture != 90) fail("wgmma on a card that has none");
  own_warp().is_open = true;
}

void start_product(const Lanes& lanes) {
  Warp& warp = own_warp();
  if (!warp.is_open) fail("a product with no fence before it");
  const ProductOperands& first = operands_of(lanes, 0);
  for (int lane = 1; lane < kLanes; ++lane) {
    if (operands_of(lanes, lane).a != first.a || operands_of(lanes, lane).b != first.b)
      fail("descriptors that differ within a warp");
  }
  std::vector<Reading>& readings = warp.groups.back();
  Matrix<kRows, kDepth> a{};
  Matrix<kDepth, kMostColumns> b{};
  if (first.a_words != nullptr) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto values = read_eight(operands_of(lanes, lane).a_words, first.is_half, readings);
      for (int i = 0; i < 8; ++i) a[a_cell(lane, i).row][a_cell(lane, i).column] = values[i];
    }
    read_shared(first.b, 0, {kDepth, first.columns}, first.is_half, readings,
                [&](int k, int column, float value) { b[k][column] = value; });
  } else {
    read_shared(first.a, position().thread / kLanes % 4 * kRows, {kRows, kDepth}, first.is_half,
                readings, [&](int row, int k, float value) { a[row][k] = value; });
    read_shared(first.b, 0, {first.columns, kDepth}, first.is_half, readings,
                [&](int column, int k, float value) { b[k][column] = value; });
  }
  auto& sums = put_in_flight(lanes, warp).values;
  if (!first.adds) sums = {};
  for (int row = 0; row < kRows; ++row) {
    for (int start = 0; start < first.columns; start += 16) {
      std::array<float, 16> product{};
      for (int k = 0; k < kDepth; ++k) {
        for (int i = 0; i < 16; ++i) product[i] += a[row][k] * b[k][start + i];
      }
      for (int i = 0; i < 16; ++i) sums[row][start + i] += product[i];
    }
  }
}

void close_products(const Lanes& /*lanes*/) {
  Warp& warp = own_warp();
  warp.is_open = false;
  ++warp.closed_groups;
  warp.groups.emplace_back();
}

void finish_products(const Lanes& lanes) {
  Warp& warp = own_warp();
  const int groups_left = *static_cast<const int*>(lanes[0]);
  for (; std::ssize(warp.groups) > groups_left + 1; warp.groups.pop_front()) {
    for (const Reading& reading : warp.groups.front()) {
      if (std::memcmp(reading.from, reading.words.data(), sizeof(Words)) != 0)
        fail("an operand that changed while its product ran");
    }
  }
  for (auto sums = warp.sums.begin(); sums != warp.sums.end();) {
    if (sums->second.last_group >= warp.closed_groups - groups_left) {
      ++sums;
      continue;
    }
    sums->second.for_each([](float& own, float value) {
      if (std::bit_cast<std::uint32_t>(own) != kInFlight)
        fail("sums that were written while their product ran");
      own = value;
    });
    sums = warp.sums.erase(sums);
  }
}

}  // namespace gatherops::emulator
