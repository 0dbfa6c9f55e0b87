// The register-tiled matrix product: C = A * B, where B and C are panels a few vectors wide.

#if defined(GATHEROPS_SIMD_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_GEMM_INL_H
#undef GATHEROPS_SIMD_GEMM_INL_H
#else
#define GATHEROPS_SIMD_GEMM_INL_H
#endif

#include <array>

#include "simd/bfloat16-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

/// A tile's sums, one row of B and one element of A fill the registers.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = HWY_REGISTERS == 32 ? 4 : 2;
/// The row stride of B and C.
constexpr Index kPanelWidth = kPanelVectors * kLanes;

struct Product {
  /// Read one element at a time, so any strides serve and a transpose is free.
  const float* a;
  Index a_row_stride;
  Index a_depth_stride;
  const float* b;  ///< [depth, kPanelWidth]
  float* c;        ///< [rows, kPanelWidth]
  Index rows;
  Index depth;
  /// A factor for each column of C, whose old values are then added. Null overwrites C.
  const float* rescale = nullptr;
  /// Whether each float of A and B packs two bfloat16 that follow each other in depth. `depth` and
  /// the strides count floats.
  bool packed = false;
  float scale = 1;  ///< Multiplies a packed product that overwrites C.
};

/// The micro-kernel: sums that stay in registers, and start as zeros.
template <int kRows, int kVectors, bool kPacked = false>
class Tile {
 public:
  HWY_INLINE Tile() {
    HWY_UNROLL(8)
    for (auto& row : sums_) {
      HWY_UNROLL(4)
      for (Floats& sum : row) sum = hn::Zero(kFloats);
    }
  }

  /// Adds `a(row)` times the vectors at `b` to each row.
  template <class Column>
  HWY_INLINE void add_outer_product(const Column& a, const float* b) {
    std::array<Floats, kVectors> b_row;
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) b_row[v] = load(b + v * kLanes);
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      const Floats element = hn::Set(kFloats, a(row));
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kPacked) {
          sums_[row][v] = add_packed_products(element, b_row[v], sums_[row][v]);
        } else {
          sums_[row][v] = hn::MulAdd(element, b_row[v], sums_[row][v]);
        }
      }
    }
  }

  /// Calls `body(row, sums)` with each row's array of vectors.
  template <class Body>
  HWY_INLINE void for_each_row(const Body& body) const {
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) body(row, sums_[row]);
  }

 private:
  std::array<std::array<Floats, kVectors>, kRows> sums_;
};

/// Adds one row of a tile to memory.
template <std::size_t kVectors>
HWY_INLINE void add_to(float* to, const std::array<Floats, kVectors>& sums) {
  HWY_UNROLL(4)
  for (std::size_t v = 0; v < kVectors; ++v) {
    store(hn::Add(load(to + v * kLanes), sums[v]), to + v * kLanes);
  }
}

template <int kRows, int kVectors, bool kPacked>
HWY_INLINE void multiply_tile(const Product& product, Index first_row) {
  Tile<kRows, kVectors, kPacked> tile;
  const Index row_stride = product.a_row_stride;
  const Index depth_stride = product.a_depth_stride;
  const float* a = product.a + first_row * row_stride;
  const float* const end = product.b + product.depth * kPanelWidth;
  for (const float* b = product.b; b != end; b += kPanelWidth, a += depth_stride) {
    tile.add_outer_product([&](int row) { return a[row * row_stride]; }, b);
  }
  float* const c = product.c + first_row * kPanelWidth;
  const float* const rescale = product.rescale;
  tile.for_each_row([&](int row, const auto& sums) HWY_ATTR {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      float* const to = c + row * kPanelWidth + v * kLanes;
      Floats sum = sums[v];
      if (rescale != nullptr) {
        sum = hn::MulAdd(load(rescale + v * kLanes), load(to), sum);
      } else if constexpr (kPacked) {
        sum = hn::Mul(sum, hn::Set(kFloats, product.scale));
      }
      hn::Store(sum, kFloats, to);
    }
  });
}

template <int kVectors, bool kPacked>
HWY_NOINLINE void multiply_panel(const Product product) {
  Index row = 0;
  for (; row + kTileRows <= product.rows; row += kTileRows) {
    multiply_tile<kTileRows, kVectors, kPacked>(product, row);
  }
  if (row + 4 <= product.rows) {
    multiply_tile<4, kVectors, kPacked>(product, row);
    row += 4;
  } else if (row + 2 <= product.rows) {
    multiply_tile<2, kVectors, kPacked>(product, row);
    row += 2;
  }
  if (row < product.rows) multiply_tile<1, kVectors, kPacked>(product, row);
}

/// Computes the first `vectors` vectors of each row of C. Every element is summed in order of
/// depth, whichever tile it falls in.
HWY_INLINE void multiply(const Product& product, Index vectors) {
  with_constant<kPanelVectors>(vectors, [&](auto count) HWY_ATTR {
    (product.packed ? multiply_panel<count(), true> : multiply_panel<count(), false>)(product);
  });
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
