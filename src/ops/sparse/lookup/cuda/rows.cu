// gather and scatter, with a thread for each element of the result. A stable sort by target gives
// a scatter its fixed order.

#include <bit>

#include "cuda/for_each.h"
#include "cuda/sort.h"
#include "ops/sparse/cuda/pairs.h"
#include "ops/sparse/lookup/cuda/choose.h"

namespace gatherops::sparse {
namespace {

struct Shares {
  View<2> source;
  View<2> rows;
  View<2> tallies;
  Index source_rows;
  Index width;
  bool is_mean;
  Alarm alarm;

  /// What entry (m, k) gets of its row's element c, times `factor`.
  [[nodiscard]] GATHEROPS_DEVICE double of(Index m, Index k, Index c, double factor) const {
    const Index row = rows.index(m, k);
    if (row == -1) return 0;
    if (row < 0 || row >= source_rows) {
      alarm.raise(Rule::kLinkedRow);
      return kNaN<double>;
    }
    const double whole = factor * source.get<double>(row, c);
    if (!tallies.present()) return whole;
    if (is_mean) return whole / *tallies.at<Row>(row);
    return *tallies.at<Row>(row, c) == m * width + k ? whole : 0;
  }
};

struct SortedTerms {
  StackReader<View<2>> values;
  View<2> weights;
  Keyed sorted;
  Index count;
  Index width;
  Reduction reduce;

  [[nodiscard]] GATHEROPS_DEVICE Range of_row(Index row) const {
    const Index begin = first_at_least(sorted.keys, {0, count}, row);
    return {begin, first_at_least(sorted.keys, {begin, count}, row + 1)};
  }

  GATHEROPS_DEVICE void include(Range positions, Index c, Reduced& reduced) const {
    for (Index position = positions.begin; position < positions.end; ++position) {
      const Index entry = sorted.values[position];
      const Index m = width == 1 ? entry : entry / width;
      const double weight = weights.present() ? weights.get<double>(m, entry - m * width) : 1;
      reduced.include(weight * values.number(m, c), static_cast<Row>(entry), reduce);
    }
  }
};

}  // namespace

void gather_cuda(Queue& queue, const GatherCall& call, const Config& /*config*/) {
  const Shares shares{call.source,  call.links.rows,
                      call.tallies, call.source.shape()[0],
                      call.width(), call.reduce == Reduction::kMean,
                      queue.alarm()};
  const Index count = call.links.rows.shape()[0];
  const Index channels = call.source.shape()[1];
  const View<2> weights = call.links.weights;
  const View<2> output = call.output;
  for_each(queue, call.output ? count * channels : 0, [=] __device__(Index element) {
    const Index m = element / channels;
    const Index c = element % channels;
    double sum = 0;
    for (Index k = 0; k < shares.width; ++k)
      sum += shares.of(m, k, c, weights.present() ? weights.get<double>(m, k) : 1);
    output.set(sum, m, c);
  });
  const View<2> partner = call.partner;
  const View<2> dots = call.dots;
  for_each(queue, call.dots ? count * shares.width : 0, [=] __device__(Index entry) {
    const Index m = entry / shares.width;
    const Index k = entry % shares.width;
    double sum = 0;
    for (Index c = 0; c < channels; ++c) sum += shares.of(m, k, c, partner.get<double>(m, c));
    dots.set(sum, m, k);
  });
}

void scatter_cuda(Queue& queue, const ScatterCall& call, const Config& /*config*/) {
  const Index count = call.entries();
  const Index width = call.width();
  const Index targets = call.output.shape()[0];
  const Index channels = call.output.shape()[1];
  const View<2> rows = call.links.rows;
  const Alarm alarm = queue.alarm();
  const bool refuses_gaps = call.refuses_gaps;
  const Keyed items{queue.scratch<Index>(count), queue.scratch<Index>(count)};
  for_each(queue, count, [=] __device__(Index entry) {
    const Index row = rows.index(entry / width, entry % width);
    const bool is_row = row >= 0 && row < targets;
    if (!is_row && (refuses_gaps || row != -1))
      alarm.raise(refuses_gaps ? Rule::kSample : Rule::kLinkedRow);
    items.keys[entry] = is_row ? row : targets;
    items.values[entry] = entry;
  });
  const auto bits = static_cast<int>(std::bit_width<std::uint64_t>(targets));
  const SortedTerms terms{StackReader<View<2>>(call.values),
                          call.links.weights,
                          sort_by_key(queue, items, count, bits),
                          count,
                          width,
                          call.reduce};

  // A row's first piece is reduced with the row. At most one later piece starts in each run of
  // kPieceTerms positions, as the piece before it fills so many.
  const bool wants_tallies = call.wants_tallies();
  const bool only_counts = wants_tallies && call.reduce == Reduction::kMean;
  const Index runs = only_counts ? 0 : ceil_div(count, kPieceTerms);
  auto* const pieces = queue.scratch<Reduced>(runs * channels);
  for_each(queue, runs * channels, [=] __device__(Index element) {
    const Index start = element / channels * kPieceTerms;
    if (terms.sorted.keys[start] == targets) return;
    const Range all = terms.of_row(terms.sorted.keys[start]);
    const Index begin = all.begin + round_up(start - all.begin, kPieceTerms);
    Reduced reduced{0, -1};
    terms.include({begin, std::min(begin + kPieceTerms, all.end)}, element % channels, reduced);
    pieces[element] = reduced;
  });
  const View<2> output = call.output;
  for_each(queue, targets * channels, [=] __device__(Index element) {
    const Index row = element / channels;
    const Index c = element % channels;
    const Range all = terms.of_row(row);
    if (only_counts) {
      *output.at<Row>(row) = static_cast<Row>(all.size());
      return;
    }
    Reduced reduced{0, -1};
    terms.include({all.begin, std::min(all.begin + kPieceTerms, all.end)}, c, reduced);
    for (Index begin = all.begin + kPieceTerms; begin < all.end; begin += kPieceTerms) {
      const Reduced piece = pieces[begin / kPieceTerms * channels + c];
      reduced.include(piece.value, piece.winner, terms.reduce);
    }
    if (wants_tallies) {
      *output.at<Row>(row, c) = reduced.winner;
    } else {
      const bool divides = terms.reduce == Reduction::kMean && all.size() > 1;
      output.set(divides ? reduced.value / static_cast<double>(all.size()) : reduced.value, row, c);
    }
  });
}

}  // namespace gatherops::sparse
