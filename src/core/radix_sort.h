#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "core/parallel.h"
#include "core/scratch.h"

namespace gatherops {

/// Sorts by `key_of(item)`, a non-negative number of at most `bits` bits. Stable and threaded.
template <class Item, class KeyOf>
void radix_sort(const Context& context, std::span<Item> items, int bits, const KeyOf& key_of) {
  if (std::ranges::is_sorted(items, {}, key_of)) return;
  constexpr int kMostDigitBits = 11;  // One write stream for each digit must fit the cache.
  const Index count = std::ssize(items);
  const Index passes = ceil_div(bits, kMostDigitBits);
  const Index digit_bits = ceil_div(bits, passes);
  const Index digits = Index{1} << digit_bits;
  const int parts = useful_threads(context, 8.0 * static_cast<double>(count));
  const Index part_size = ceil_div(count, parts);

  const Scratch<Item> spare(context, count);
  const Scratch<Index> places(context, parts * digits);
  Item* from = items.data();
  Item* to = spare.data();
  for (Index pass = 0; pass < passes; ++pass, std::swap(from, to)) {
    const auto for_each_item = [&](const auto& body) {
      parallel_ranges(context, parts, count, part_size, [&](int, Range range) {
        Index* const own = &places[range.begin / part_size * digits];
        const Index shift = pass * digit_bits;
        const Index mask = digits - 1;
        const Item* const end = from + range.end;
        for (const Item* item = from + range.begin; item < end; ++item) {
          body(*item, own[(key_of(*item) >> shift) & mask]);
        }
      });
    };
    std::fill_n(places.data(), parts * digits, 0);
    for_each_item([](const Item&, Index& place) { ++place; });
    Index total = 0;
    for (Index digit = 0; digit < digits; ++digit) {
      for (Index part = 0; part < parts; ++part) {
        total += std::exchange(places[part * digits + digit], total);
      }
    }
    for_each_item([to](const Item& item, Index& place) { to[place++] = item; });
  }
  if (from != items.data()) std::copy_n(from, count, items.data());
}

}  // namespace gatherops
