// The definitions of the lookups.

#include <map>
#include <vector>

#include "core/config.h"
#include "core/matrix.h"
#include "core/new_tensor.h"
#include "ops/sparse/lookup/unique_result.h"

namespace gatherops::sparse {
namespace {

std::vector<Index> whole_coordinate(const StackReader<Matrix>& coords, Index row) {
  std::vector<Index> coordinate(coords.columns);
  for (Index c = 0; c < coords.columns; ++c) coordinate[c] = coords.index(row, c);
  return coordinate;
}

double weight_at(const Links& links, Index m, Index k) {
  return links.weights ? Matrix(*links.weights).get<double>(m, k) : 1;
}

}  // namespace

void find_reference(const Context& /*context*/, const FindCall& call, const Config& /*config*/) {
  const StackReader<Matrix> coords(call.coords);
  std::map<std::vector<Index>, Index> lowest;
  for (Index row = 0; row < coords.split; ++row) lowest.emplace(whole_coordinate(coords, row), row);
  for (Index query = 0; query < call.rows.shape()[0]; ++query) {
    const auto found = lowest.find(whole_coordinate(coords, coords.split + query));
    *Matrix(call.rows).at<Index>(query) = found != lowest.end() ? found->second : -1;
  }
}

UniqueResult unique_reference(const Context& context, const UniqueCall& call,
                              const Config& /*config*/) {
  const StackReader<Matrix> coords(call.coords);
  const auto make = [&](DType dtype, const Dims& shape) {
    return new_tensor(context, dtype, shape);
  };
  const Tensor inverse = make(DType::kInt64, {call.coords.rows()});
  std::map<std::vector<Index>, Index> numbers;
  std::vector<Index> first_rows;
  for (Index row = 0; row < call.coords.rows(); ++row) {
    const auto [entry, is_new] = numbers.emplace(whole_coordinate(coords, row), first_rows.size());
    if (is_new) first_rows.push_back(row);
    data_of<Index>(inverse)[row] = entry->second;
  }
  UniqueResult result = new_unique_result(call, std::ssize(first_rows), inverse, make);
  std::ranges::copy(first_rows, data_of<Index>(result.distinct.first_rows));
  for (Index i = 0; i < result.coords.shape()[0]; ++i) {
    copy_coordinate(coords, first_rows[i], result.coords.data(), result.coords.dtype(), i);
  }
  return result;
}

void scatter_reference(const Context& /*context*/, const ScatterCall& call,
                       const Config& /*config*/) {
  const StackReader<Matrix> values(call.values);
  const Matrix rows(call.links.rows);
  const Matrix output(call.output);
  const Index width = call.width();
  std::vector<std::vector<Row>> entries(call.output.shape()[0]);
  for (Row entry = 0; entry < call.entries(); ++entry) {
    const Index row = rows.index(entry / width, entry % width);
    if (row >= 0) entries[row].push_back(entry);
  }
  for (Index row = 0; row < std::ssize(entries); ++row) {
    const auto count = static_cast<Row>(entries[row].size());
    if (call.wants_tallies() && call.reduce == Reduction::kMean) {
      *output.at<Row>(row) = count;
      continue;
    }
    for (Index c = 0; c < values.columns; ++c) {
      Reduced reduced{0, -1};
      for (const Row entry : entries[row]) {
        const Index m = entry / width;
        reduced.include(weight_at(call.links, m, entry % width) * values.number(m, c), entry,
                        call.reduce);
      }
      if (call.wants_tallies()) {
        *output.at<Row>(row, c) = reduced.winner;
      } else {
        output.set(reduced.value / (call.reduce == Reduction::kMean ? std::max(count, 1) : 1), row,
                   c);
      }
    }
  }
}

void gather_reference(const Context& /*context*/, const GatherCall& call,
                      const Config& /*config*/) {
  const Matrix source(call.source);
  const Matrix rows(call.links.rows);
  const Index channels = call.source.shape()[1];
  // What entry (m, k) gets of its row's element c, times `factor`.
  const auto share = [&](Index m, Index k, Index c, double factor) -> double {
    const Index row = rows.index(m, k);
    if (row < 0) return 0;
    const double whole = factor * source.get<double>(row, c);
    if (!call.tallies) return whole;
    const Matrix tallies(*call.tallies);
    if (call.reduce == Reduction::kMean) return whole / static_cast<double>(tallies.index(row));
    return tallies.index(row, c) == m * call.width() + k ? whole : 0;
  };
  for (Index m = 0; m < call.links.rows.shape()[0]; ++m) {
    for (Index c = 0; call.output && c < channels; ++c) {
      double sum = 0;
      for (Index k = 0; k < call.width(); ++k) sum += share(m, k, c, weight_at(call.links, m, k));
      Matrix(*call.output).set(sum, m, c);
    }
    for (Index k = 0; call.dots && call.partner && k < call.width(); ++k) {
      const Matrix partner(*call.partner);
      double sum = 0;
      for (Index c = 0; c < channels; ++c) sum += share(m, k, c, partner.get<double>(m, c));
      Matrix(*call.dots).set(sum, m, k);
    }
  }
}

}  // namespace gatherops::sparse
