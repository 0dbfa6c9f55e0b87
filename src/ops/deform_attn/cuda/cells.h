#pragma once

// What the dense kernels share. A point lies in a cell, between four pixels. Cell (0, 0) has pixel
// (0, 0) as its last corner, so a level has (height + 1) x (width + 1) cells.

#include "cuda/vector.h"
#include "ops/deform_attn/cuda/dense_plan.h"

namespace gatherops::deform::dense {

using namespace cuda;  // NOLINT(google-build-using-namespace)

/// One instruction, because the size is a constant. With a stride in a register it is three to six,
/// so the indices that loops use are multiplied by the number of heads beforehand.
template <int kChannels, class T>
GATHEROPS_DEVICE T* row_at(T* rows, int index) {
  return rows + Index{index} * kChannels;
}

/// One or two numbers as they were loaded: of float32, or of the value's 16-bit T. They are
/// widened only where they are used, so that nothing waits for the load before then.
template <class T, int kCount>
struct Loaded {
  GATHEROPS_DEVICE void load(const void* data, DType dtype, unsigned index) {
    if (is_narrow(dtype)) {
      using Bits = std::conditional_t<kCount == 1, std::uint16_t, std::uint32_t>;
      words.at[0] = load_once(static_cast<const Bits*>(data) + index);
    } else {
      words = load_once(static_cast<const decltype(words)*>(data) + index);
    }
  }

  [[nodiscard]] GATHEROPS_DEVICE float get(DType dtype, int i = 0) const {
    if constexpr (sizeof(T) == 2) {
      if (is_narrow(dtype)) return widen(T{static_cast<std::uint16_t>(words.at[0] >> 16 * i)});
    }
    return bits_as<float>(words.at[i]);
  }

  GATHEROPS_DEVICE static void store(void* data, DType dtype, unsigned index, const float* from) {
    if (is_narrow(dtype)) {
      store_narrowed<T, kCount>(row_at<kCount>(static_cast<T*>(data), index), from);
    } else {
      store_narrowed<float, kCount>(row_at<kCount>(static_cast<float*>(data), index), from);
    }
  }

  GATHEROPS_DEVICE static bool is_narrow(DType dtype) {
    return sizeof(T) == 2 && dtype != DType::kFloat32;
  }

  Vector<std::uint32_t, kCount> words{};
};

struct Spot {
  int column;
  int row;
  float right;  ///< How far the point lies towards the cell's second column.
  float below;  ///< Likewise its second row.
  bool inside;  ///< False also if the location is not finite.
};

/// A point of a fused call, as the gathers leave it for the value's gradient.
struct alignas(16) Located {
  float right;
  float below;
  float weight;
  int cell;  ///< Its row above 16 bits of column, or -1.
};

struct Along {
  float cell;
  float towards;
};

/// The cell is exact without doubles: where the position rounds up to a whole pixel, the second FMA
/// comes out negative.
GATHEROPS_DEVICE Along cell_along(float location, float size) {
  const float cell = std::floor(std::fma(location, size, 0.5F));
  const float towards = std::fma(location, size, 0.5F - cell);
  const float back = towards < 0 ? 1 : 0;
  return {cell - back, towards + back};
}

/// A number with twice float32's digits.
struct alignas(8) SplitFloat {
  float high;
  float low;

  GATHEROPS_DEVICE static SplitFloat of(double number) {
    const auto high = static_cast<float>(number);
    return {high, static_cast<float>(number - high)};
  }

  [[nodiscard]] GATHEROPS_DEVICE SplitFloat times(float factor) const {
    const float product = high * factor;
    return {product, std::fma(low, factor, std::fma(high, factor, -product))};
  }
};

/// For a point that lies `offset * scale` pixels from a reference point. Whole pixels are taken out
/// of both terms first, so that a far point keeps the bits of its fraction.
GATHEROPS_DEVICE Along cell_along(float reference, float size, float offset, SplitFloat scale) {
  const float cell = std::floor(std::fma(reference, size, 0.5F));
  const float moved = std::floor(offset * scale.high);
  const float towards = std::fma(reference, size, 0.5F - cell) +
                        std::fma(offset, scale.low, std::fma(offset, scale.high, -moved));
  const float further = std::floor(towards);
  return {cell + moved + further, towards - further};
}

GATHEROPS_DEVICE Spot spot_of(Along x, Along y, const Level& level) {
  const bool inside =
      (x.cell >= 0) & (x.cell <= level.width) & (y.cell >= 0) & (y.cell <= level.height);
  return {inside ? static_cast<int>(x.cell) : -1, inside ? static_cast<int>(y.cell) : -1, x.towards,
          y.towards, inside};
}

GATHEROPS_DEVICE Spot locate(float x, float y, const Level& level) {
  return spot_of(cell_along(x, level.width), cell_along(y, level.height), level);
}

GATHEROPS_DEVICE std::array<float, kCorners> corner_factors(float right, float below,
                                                            float weight) {
  const float upper = weight * (1 - below);
  const float lower = weight * below;
  return {upper * (1 - right), upper * right, lower * (1 - right), lower * right};
}

/// Calls `body(T{}, std::integral_constant<int, D>{})`.
template <class Body>
void with_row_type(const Problem& p, const Body& body) {
  with_element_type(p.dtype, [&]<class T>(T element) {
    if constexpr (sizeof(T) == 8) {
      unsupported(p.dtype);
    } else if (p.channels == 32) {
      body(element, std::integral_constant<int, 32>{});
    } else {
      body(element, std::integral_constant<int, 16>{});
    }
  });
}

}  // namespace gatherops::deform::dense
