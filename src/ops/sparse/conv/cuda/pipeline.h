#pragma once

// The pipelined matrix product of the tiled kernels. Shared memory is addressed in bytes from its
// start, so that most of each address is a constant.

#include "cuda/shared_tile.h"
#include "cuda/vector.h"
#include "ops/sparse/cuda/pairs.h"

namespace gatherops::sparse::tiled {

/// A lane's share of 16 x 8 sums.
using Quad = std::array<float, 4>;

GATHEROPS_DEVICE unsigned own_lane() { return static_cast<unsigned>(thread_index()) % kWarp; }
/// Through a shuffle, which tells the compiler that all lanes agree.
GATHEROPS_DEVICE unsigned own_warp() {
  return cuda::shuffle(static_cast<unsigned>(thread_index()) / kWarp, 0);
}
/// Through a shuffle, or ptxas computes it again in each round of a loop.
GATHEROPS_DEVICE unsigned held(unsigned value) { return cuda::shuffle(value, own_lane()); }

constexpr unsigned parts_of(unsigned whole, unsigned part) { return (whole + part - 1) / part; }

/// A matrix of 16-bit elements in global memory.
struct Pitched {
  Pitched() = default;
  Pitched(const TensorView& matrix)
      : data(static_cast<std::byte*>(const_cast<void*>(matrix.data()))),
        pitch(matrix.shape()[0] > 1 ? 2 * matrix.strides()[0] : 0),
        rows(matrix.shape()[0]),
        columns(static_cast<int>(matrix.shape()[1])) {}

  std::byte* data = nullptr;
  unsigned pitch = 0;  ///< In bytes.
  unsigned rows = 0;
  int columns = 0;
};

template <class Byte>
GATHEROPS_DEVICE Byte* row_of(Byte* matrix, unsigned row, unsigned pitch) {
  return matrix + std::uint64_t{row} * pitch;
}

/// A matrix in shared memory: slabs of up to 64 columns, whose 16-byte packs are permuted so that
/// neither ldmatrix nor the copies meet bank conflicts.
template <int kRows, int kColumns>
struct Slabs {
  static constexpr int kSlab = kColumns % 64 == 0 ? 64 : kColumns % 32 == 0 ? 32 : 16;
  static constexpr int kPacks = kSlab / 8;
  static constexpr int kRowBytes = 2 * kSlab;
  static constexpr int kSlabBytes = kRows * kRowBytes;

  GATHEROPS_DEVICE static unsigned at(unsigned row, unsigned pack) {
    const unsigned plain = row * kRowBytes + pack % kPacks * 16;
    return pack / kPacks * kSlabBytes + (plain ^ (plain >> 7 & (kPacks - 1)) << 4);
  }
  /// at(row + rows, pack + packs) from at(row, pack), if 8 divides `rows` and the packs share no
  /// bit.
  GATHEROPS_DEVICE static unsigned moved(unsigned own, int rows, int packs) {
    return (own ^ packs % kPacks * 16) + rows * kRowBytes + packs / kPacks * kSlabBytes;
  }
};

/// A block's sums. Its warps lie kDown x kAcross, in kDeep teams that share out the kTerms of each
/// round. A warp's tiles of 16 rows interleave with the other warps'.
template <int kRows, int kColumns, int kTerms, int kDown, int kAcross, int kDeep, int kResident>
struct Shape {
  static constexpr int kBlockRows = kRows;
  static constexpr int kBlockColumns = kColumns;
  static constexpr int kRoundTerms = kTerms;
  static constexpr int kWarpsDown = kDown;
  static constexpr int kWarpsAcross = kAcross;
  static constexpr int kTeams = kDeep;
  static constexpr int kBlocks = kResident;
  static constexpr int kThreads = kWarp * kDown * kAcross * kDeep;
  static constexpr int kM = kRows / kDown / 16;
  static constexpr int kN = kColumns / kAcross / 8;
  static constexpr int kLeftBytes = 2 * kRows * kTerms;
  static constexpr int kStageBytes = kLeftBytes + 2 * kColumns * kTerms;
  static_assert(kTerms % (32 * kDeep) == 0 && (kAcross == 1 || (kN & (kN - 1)) == 0));

  using Sums = std::array<std::array<Quad, kN>, kM>;
};

/// Adds `rounds` products of two tiles, through 2 to 4 `stages`. `load(byte)` starts the copies of
/// the next round; the caller has done so, and closed a group, for the first `stages - 1`. A tile
/// is [terms, its side] if transposed, and otherwise the reverse.
template <class T, class S, bool kTransposeA, bool kTransposeB, class Load>
GATHEROPS_DEVICE void multiply(typename S::Sums& sums, int rounds, int stages, const Load& load) {
  using A = std::conditional_t<kTransposeA, Slabs<S::kRoundTerms, S::kBlockRows>,
                               Slabs<S::kBlockRows, S::kRoundTerms>>;
  using B = std::conditional_t<kTransposeB, Slabs<S::kRoundTerms, S::kBlockColumns>,
                               Slabs<S::kBlockColumns, S::kRoundTerms>>;
  const unsigned lane = own_lane();
  const unsigned warp = own_warp();
  const unsigned row = warp % S::kWarpsDown * 16;
  const unsigned column = warp / S::kWarpsDown % S::kWarpsAcross * S::kN * 8;
  const unsigned term = warp / (S::kWarpsDown * S::kWarpsAcross) * 16;
  const unsigned split = lane / 16 * 8 + lane % 8;
  const unsigned own_a = held(kTransposeA ? A::at(term + split, row / 8 + lane / 8 % 2)
                                          : A::at(row + lane % 16, lane / 16));
  const unsigned own_b = held(kTransposeB ? B::at(term + lane % 16, column / 8 + lane / 16)
                                          : B::at(column + split, lane / 8 % 2));
  const unsigned last = (stages - 1) * S::kStageBytes;
  unsigned use = 0;
  unsigned refill = last;

  GATHEROPS_NO_UNROLL
  for (int left = rounds; left > 0; --left) {
    stages == 2 ? finish_copies<0>() : stages == 3 ? finish_copies<1>() : finish_copies<2>();
    sync_block();
    if (left >= stages) load(refill);
    close_copy_group();
    // Each 32 terms are summed by themselves first: tensor cores truncate, which a long sum would
    // show. Unrolled, this loop spills.
    GATHEROPS_NO_UNROLL
    for (int k = 0; k < S::kRoundTerms; k += 32 * S::kTeams) {
      std::array<std::array<Words, 2>, S::kM> a;
      GATHEROPS_UNROLL
      for (int i = 0; i < 2 * S::kM; ++i) {
        const int down = i / 2 * S::kWarpsDown * 16;
        const int at = k + i % 2 * 16 * S::kTeams;
        const unsigned own =
            kTransposeA ? A::moved(own_a, at, down / 8) : A::moved(own_a, down, at / 8);
        a[i / 2][i % 2] = load_matrices<kTransposeA>(shared_memory() + (use + own));
      }
      GATHEROPS_UNROLL
      for (int n = 0; n < S::kN; n += 2) {
        std::array<Words, 2> b;
        GATHEROPS_UNROLL
        for (int i = 0; i < 2; ++i) {
          const int at = k + i * 16 * S::kTeams;
          const unsigned own =
              kTransposeB ? B::moved(own_b, at, n) : B::moved(own_b, 8 * n, at / 8);
          b[i] = load_matrices<kTransposeB>(shared_memory() + (use + S::kLeftBytes + own));
        }
        GATHEROPS_UNROLL
        for (int i = 0; i < 2 * S::kM; ++i) {
          const int m = i / 2;
          const int word = i % 2 * 2;
          Quad part{};
          mma<T>(part, a[m][0], b[0][word], b[0][word + 1]);
          mma<T>(part, a[m][1], b[1][word], b[1][word + 1]);
          GATHEROPS_UNROLL
          for (int e = 0; e < 4; ++e) sums[m][n + i % 2][e] += part[e];
        }
      }
    }
    refill = use;
    use = use == last ? 0 : use + S::kStageBytes;
  }
}

}  // namespace gatherops::sparse::tiled
