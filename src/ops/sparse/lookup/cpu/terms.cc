#include "ops/sparse/lookup/cpu/terms.h"

#include <bit>

#include "core/matrix.h"
#include "core/radix_sort.h"

namespace gatherops::sparse {

namespace {

using Term = GroupedTerms::Term;

/// Calls `body(term)` for the entries of some rows. An entry of -1 goes past the last target.
template <class Body>
void for_each_term(const ScatterCall& call, Range range, const Body& body) {
  const Index nowhere = call.output.shape()[0];
  for_each_index(call.links.rows, range, [=](Index entry, Index row) {
    body(Term{static_cast<Row>(row < 0 ? nowhere : row), static_cast<Row>(entry)});
  });
}

/// One pass, in which each of `parts` threads has a counter for every target.
void counting_sort(const Context& context, const ScatterCall& call, int parts, Term* terms) {
  const Index targets = call.output.shape()[0] + 1;
  const Index rows = call.links.rows.shape()[0];
  const Scratch<Row> places(context, parts * targets);
  const auto rows_of = [&](Index part) { return nth_range(part, ceil_div(rows, parts), rows); };
  parallel_for(context, parts, parts, [&](int, Index part) {
    Row* const own = &places[part * targets];
    std::fill_n(own, targets, 0);
    for_each_term(call, rows_of(part), [own](Term term) { ++own[term.target]; });
  });
  Row total = 0;
  for (Index target = 0; target < targets; ++target) {
    for (Index part = 0; part < parts; ++part)
      total += std::exchange(places[part * targets + target], total);
  }
  parallel_for(context, parts, parts, [&](int, Index part) {
    for_each_term(call, rows_of(part), [terms, own = &places[part * targets]](Term term) {
      terms[own[term.target]++] = term;
    });
  });
}

}  // namespace

GroupedTerms::GroupedTerms(const Context& context, const ScatterCall& call)
    : terms_(context, call.entries()), size_(call.entries()) {
  if (size_ == 0) return;
  const Index targets = call.output.shape()[0];
  const int threads = useful_threads(context, 4.0 * static_cast<double>(size_));
  Term* const terms = terms_.data();
  // The counters may not outnumber the entries by much.
  if (const Index parts = std::min<Index>(threads, 2 * size_ / targets); 2 * parts >= threads) {
    counting_sort(context, call, static_cast<int>(parts), terms);
  } else {
    parallel_ranges(context, threads, size_ / call.width(), task_size(8192), [&](int, Range range) {
      for_each_term(call, range, [terms](Term term) { terms[term.entry] = term; });
    });
    radix_sort(context, std::span(terms, size_),
               static_cast<int>(std::bit_width<std::uint64_t>(targets)),
               [](const Term& term) { return term.target; });
  }
  size_ = first_for(targets, {0, size_});
}

std::vector<Range> GroupedTerms::pieces() const {
  std::vector<Range> all;
  for (Index begin = 0; begin + kPieceTerms < size_;) {
    const Index further = terms_[begin + kPieceTerms].target;
    if (further != terms_[begin].target) {
      begin = first_for(further, {begin, begin + kPieceTerms});
      continue;
    }
    const Index end = first_for(further + 1, {begin, size_});
    for (const Range piece : Parts({begin, end}, kPieceTerms)) all.push_back(piece);
    begin = end;
  }
  return all;
}

}  // namespace gatherops::sparse
