#pragma once

// The checked arguments of the lookups, on any device.

#include <cmath>
#include <cstdint>
#include <optional>

#include "core/arithmetic.h"
#include "core/portable.h"
#include "gatherops/lookup.h"

namespace gatherops::sparse {

/// The rows of one matrix, and perhaps those of a second below them.
struct Stack {
  TensorView upper;
  std::optional<TensorView> lower{};

  [[nodiscard]] Index rows() const { return upper.shape()[0] + (lower ? lower->shape()[0] : 0); }
  [[nodiscard]] Index columns() const { return upper.shape()[1]; }
};

/// A Stack, through Matrix or cuda::View.
template <class Table>
struct StackReader {
  explicit StackReader(const Stack& stack)
      : upper(stack.upper),
        lower(stack.lower.value_or(stack.upper)),
        split(stack.upper.shape()[0]),
        columns(stack.columns()) {}

  [[nodiscard]] GATHEROPS_PORTABLE Index index(Index row, Index column) const {
    return row < split ? upper.index(row, column) : lower.index(row - split, column);
  }

  [[nodiscard]] GATHEROPS_PORTABLE double number(Index row, Index column) const {
    return row < split ? upper.template get<double>(row, column)
                       : lower.template get<double>(row - split, column);
  }

  /// The high bits are the best mixed.
  [[nodiscard]] GATHEROPS_PORTABLE std::uint64_t hash(Index row) const {
    constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
    std::uint64_t mixed = 0;
    for (Index c = 0; c < columns; ++c) {
      mixed = (mixed + static_cast<std::uint64_t>(index(row, c))) * kOdd;
      mixed ^= mixed >> 32;
    }
    return mixed * kOdd;
  }

  [[nodiscard]] GATHEROPS_PORTABLE bool same(Index a, Index b) const {
    for (Index c = 0; c < columns; ++c) {
      if (index(a, c) != index(b, c)) return false;
    }
    return true;
  }

  Table upper;
  Table lower;
  Index split;
  Index columns;
};

/// An open-addressed table, at most half full, of each distinct coordinate's lowest row. Which slot
/// that gets depends on the threads, but no result does.
struct RowSlots {
  static constexpr std::uint32_t kFree = ~std::uint32_t{0};

  explicit RowSlots(Index rows) {
    while (size() < 2 * rows) ++bits;
  }

  [[nodiscard]] constexpr Index size() const { return Index{1} << bits; }
  [[nodiscard]] constexpr Index first(std::uint64_t hash) const {
    return static_cast<Index>(hash >> (64 - bits));
  }
  [[nodiscard]] constexpr Index after(Index slot) const { return (slot + 1) & (size() - 1); }

  int bits = 1;
};

struct FindCall {
  Stack coords;            ///< The queries are its lower rows.
  MutableTensorView rows;  ///< Never empty.
};

struct UniqueCall {
  Stack coords;
  bool copies_coords;
};

struct UniqueResult {
  Distinct distinct;
  Tensor coords;  ///< Without rows, unless they were asked for.
};

/// The entries of `links` are [M, K], and entry (m, k) has the number m * K + k.
struct ScatterCall {
  Stack values;
  Links links;
  /// Never empty. If it is int32, it gets the tallies that a backward pass needs: for a mean, each
  /// row's number of terms, as [N, 1]; and otherwise the entry that wins each element.
  MutableTensorView output;
  Reduction reduce;
  bool refuses_gaps = false;  ///< Whether -1 is a bad row too.

  [[nodiscard]] bool wants_tallies() const { return output.dtype() == DType::kInt32; }
  [[nodiscard]] Index width() const { return links.rows.shape()[1]; }
  [[nodiscard]] Index entries() const { return links.rows.shape()[0] * width(); }
};

/// Both `gather` and the backward pass of `scatter`, in which each entry gets only its share of a
/// row. At least one of `output` and `dots` is present, and neither is empty.
struct GatherCall {
  TensorView source;
  Links links;
  std::optional<MutableTensorView> output;
  /// Each entry's share of its source row, dotted with row m of `partner`.
  std::optional<MutableTensorView> dots{};
  std::optional<TensorView> partner{};
  Reduction reduce = Reduction::kSum;
  std::optional<TensorView> tallies{};  ///< Unless it is a sum, or the source is empty.

  [[nodiscard]] Index width() const { return links.rows.shape()[1]; }
};

/// One element of a scatter's result, as its terms come in order.
struct Reduced {
  double value;
  Row winner;  ///< -1 until the first term.

  GATHEROPS_PORTABLE void include(double term, Row entry, Reduction reduce) {
    if (winner >= 0 && (reduce == Reduction::kSum || reduce == Reduction::kMean)) {
      value += term;
    } else if (winner < 0 || (!std::isnan(value) &&
                              !(reduce == Reduction::kMax ? term <= value : term >= value))) {
      value = term;
      winner = entry;
    }
  }
};

/// Rows with more terms are reduced in pieces of so many, which spreads a global pool over all
/// threads and keeps float32 sums short.
constexpr Index kPieceTerms = 128;

}  // namespace gatherops::sparse
