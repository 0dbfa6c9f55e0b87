// A stable sample sort: keys from a sample cut the rows into buckets, and each thread sorts whole
// buckets. That starts the threads four times, whatever the keys' width, and once for sorted rows.

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "core/parallel.h"
#include "ops/sparse/map/cpu/sites.h"

namespace gatherops::sparse {
namespace {

constexpr int kMostDigitBits = 11;  // One write stream for each digit must fit the cache.
constexpr Index kMostBuckets = 256;
constexpr Index kSamplesPerBucket = 4;

/// A stable radix sort on the bits in which the keys differ. Returns `items` or `spare`.
const KeyedRow* sort_bucket(std::span<KeyedRow> items, KeyedRow* spare) {
  if (items.empty()) return spare;
  Extent keys;
  for (const KeyedRow& item : items) keys.include({item.key, item.key});
  const Index bits = std::bit_width(static_cast<std::uint64_t>(keys.high - keys.low));
  const Index passes =
      ceil_div(bits, std::clamp<Index>(std::bit_width(items.size()), 4, kMostDigitBits));
  KeyedRow* from = items.data();
  for (Index pass = 0; pass < passes; ++pass, std::swap(from, spare)) {
    const Index digit_bits = ceil_div(bits, passes);
    const auto digit_of = [low = keys.low, shift = pass * digit_bits,
                           mask = (Key{1} << digit_bits) - 1](const KeyedRow& item) {
      return (item.key - low) >> shift & mask;
    };
    std::array<Row, 1 << kMostDigitBits> places;
    const std::span used(places.data(), std::size_t{1} << digit_bits);
    std::ranges::fill(used, 0);
    for (const KeyedRow& item : std::span(from, items.size())) ++places[digit_of(item)];
    Row total = 0;
    for (Row& place : used) total += std::exchange(place, total);
    for (const KeyedRow& item : std::span(from, items.size()))
      spare[places[digit_of(item)]++] = item;
  }
  return from;
}

class SiteSorter {
 public:
  SiteSorter(const Context& context, const MapProblem& problem, const Tensor& coords, bool coarse,
             Sites& sites, Row* order)
      : context_(context),
        problem_(problem),
        coords_(coords),
        coarse_(coarse),
        sites_(sites),
        order_(order),
        threads_(useful_threads(context, 64.0 * static_cast<double>(sites.count))),
        part_size_(ceil_div(sites.count, threads_)),
        buckets_(threads_ == 1 ? 1 : std::min<Index>(std::bit_ceil(3U * threads_), kMostBuckets)) {}

  void run() {
    if (!write_in_given_order()) sort();
    sites_.has_repeats = has_repeats_;
  }

 private:
  [[nodiscard]] Key key_of(Index row) const {
    Key key = 0;
    for (int column = 0; column < problem_.columns; ++column) {
      const Index at = coordinate_at(coords_, row, column);
      key += problem_.layout.part(column, coarse_ ? problem_.axes[column].origin(at) : at);
    }
    return key;
  }

  template <class Body>
  void for_each_part(const Body& body,
                     std::source_location where = std::source_location::current()) const {
    parallel_ranges(context_, {threads_, where}, sites_.count, part_size_,
                    [&](int, Range rows) { body(rows.begin / part_size_, rows); });
  }

  /// Returns whether that order is sorted.
  bool write_in_given_order() {
    std::atomic<bool> sorted = true;
    for_each_part([&](Index, Range rows) {
      Key before = rows.begin > 0 ? key_of(rows.begin - 1) : -1;
      Index descents = 0;
      Index repeats = 0;
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Key key = sites_.keys[row] = key_of(row);
        sites_.positions[row] = order_[row] = static_cast<Row>(row);
        descents += Index{key < before};
        repeats += Index{key == std::exchange(before, key)};
      }
      if (descents > 0) sorted = false;
      if (repeats > 0) has_repeats_ = true;
    });
    return sorted;
  }

  /// The lowest key of each bucket.
  [[nodiscard]] std::vector<Key> splitters() const {
    std::vector<KeyedRow> sample(2 * buckets_ * kSamplesPerBucket);
    const Index size = std::ssize(sample) / 2;
    for (Index i = 0; i < size; ++i) sample[i].key = sites_.keys[i * sites_.count / size];
    const KeyedRow* const sorted = sort_bucket(std::span(sample).first(size), &sample[size]);
    std::vector<Key> lowest(buckets_);
    for (Index bucket = 0; bucket < buckets_; ++bucket)
      lowest[bucket] = sorted[bucket * kSamplesPerBucket].key;
    return lowest;
  }

  /// Returns where each bucket starts in `dealt`, and the last one's end.
  std::vector<Row> deal(KeyedRow* dealt) const {
    const std::vector<Key> lowest = splitters();
    const Index parts = ceil_div(sites_.count, part_size_);
    const Scratch<Row> places(context_, parts * buckets_);
    Row* const bucket_of = order_;  // Until the sorted order is written over it.
    for_each_part([&](Index part, Range rows) {
      Row* const counts = &places[part * buckets_];
      std::fill_n(counts, buckets_, 0);
      // Step by step for a run of rows, as one row's bisection waits for each of its loads.
      for (const Range run : Parts(rows, 256)) {
        std::fill_n(bucket_of + run.begin, run.size(), 0);
        for (auto step = static_cast<Row>(buckets_ / 2); step > 0; step /= 2) {
          for (Index row = run.begin; row < run.end; ++row)
            bucket_of[row] += -Row{lowest[bucket_of[row] + step] <= sites_.keys[row]} & step;
        }
        for (Index row = run.begin; row < run.end; ++row) ++counts[bucket_of[row]];
      }
    });
    std::vector<Row> starts(buckets_ + 1);
    for (Index part = 0; part < parts; ++part) {
      Row* const own = &places[part * buckets_];
      for (Index bucket = 0, all = buckets_; bucket < all; ++bucket)
        starts[bucket] += std::exchange(own[bucket], starts[bucket]);
    }
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0);
    for_each_part([&](Index part, Range rows) {
      Row* const own = &places[part * buckets_];
      for (Index row = rows.begin; row < rows.end; ++row)
        dealt[starts[bucket_of[row]] + own[bucket_of[row]]++] = {.key = sites_.keys[row],
                                                                 .row = row};
    });
    return starts;
  }

  void sort() {
    const Scratch<KeyedRow> dealt(context_, 2 * sites_.count);
    KeyedRow* const spare = dealt.data() + sites_.count;
    const std::vector<Row> starts = deal(dealt.data());
    parallel_for(context_, threads_, buckets_, [&](int, Index bucket) {
      const Index first = starts[bucket];
      const Index count = starts[bucket + 1] - first;
      const KeyedRow* const sorted =
          sort_bucket(std::span(dealt.data() + first, count), spare + first);
      Index repeats = 0;
      for (Index i = 0; i < count; ++i) {
        sites_.keys[first + i] = sorted[i].key;
        order_[first + i] = static_cast<Row>(sorted[i].row);
        repeats += Index{i > 0 && sorted[i].key == sorted[i - 1].key};
      }
      if (repeats > 0) has_repeats_ = true;
    });
  }

  const Context& context_;
  const MapProblem& problem_;
  const Tensor& coords_;
  bool coarse_;
  Sites& sites_;
  Row* order_;
  int threads_;
  Index part_size_;
  Index buckets_;  // A power of two.
  std::atomic<bool> has_repeats_ = false;
};

}  // namespace

Sites sorted_sites(const Context& context, const MapProblem& problem, const Tensor& coords,
                   bool coarse, Row* order) {
  Sites sites(context, coords.shape()[0]);
  if (sites.count > 0) SiteSorter(context, problem, coords, coarse, sites, order).run();
  return sites;
}

}  // namespace gatherops::sparse
