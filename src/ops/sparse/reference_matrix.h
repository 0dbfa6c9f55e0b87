#pragma once

#include <vector>

#include "core/element.h"
#include "ops/sparse/map_data.h"

// What the definitions of convolution and pooling share.

namespace gatherops::sparse {

class DoubleMatrix {
 public:
  DoubleMatrix(Index rows, Index columns)
      : rows_(rows), columns_(columns), values_(rows * columns) {}
  DoubleMatrix(const Rows& from, Index rows) : DoubleMatrix(rows, from.columns) {
    for (Index i = 0; i < std::ssize(values_); ++i)
      values_[i] = get(from, i / columns_, i % columns_);
  }

  double& operator()(Index row, Index column) { return values_[row * columns_ + column]; }

  void store(const MutableRows& to) {
    for (Index row = 0; row < rows_; ++row) {
      for (Index c = 0; c < columns_; ++c) set(to, row, c, (*this)(row, c));
    }
  }

 private:
  Index rows_;
  Index columns_;
  std::vector<double> values_;
};

template <class Body>
void for_each_pair(const Pairs& pairs, Range taps, const Body& body) {
  for (Index pair = pairs.tap_starts[taps.begin]; pair < pairs.tap_starts[taps.end]; ++pair) {
    body(pairs.source_row(pair), pairs.target_row(pair));
  }
}

}  // namespace gatherops::sparse
