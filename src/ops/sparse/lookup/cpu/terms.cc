#include "ops/sparse/lookup/cpu/terms.h"

#include <bit>

#include "core/matrix.h"
#include "core/radix_sort.h"

namespace gatherops::sparse {

GroupedTerms::GroupedTerms(const Context& context, const ScatterCall& call)
    : terms_(context, call.entries()), size_(call.entries()) {
  if (size_ == 0) return;
  const Matrix rows(call.links.rows);
  const Index width = call.width();
  const Index nowhere = call.output.shape()[0];
  const int threads = useful_threads(context, 4.0 * static_cast<double>(size_));
  Term* const terms = terms_.data();
  parallel_ranges(context, threads, size_ / width, task_size(8192), [=](int, Range range) {
    for (Index m = range.begin; m < range.end; ++m) {
      for (Index k = 0, entry = m * width; k < width; ++k, ++entry) {
        const Index row = rows.index(m, k);
        terms[entry] = {static_cast<Row>(row < 0 ? nowhere : row), static_cast<Row>(entry)};
      }
    }
  });
  radix_sort(context, std::span(terms, size_),
             static_cast<int>(std::bit_width<std::uint64_t>(nowhere)),
             [](const Term& term) { return term.target; });
  size_ = first_for(nowhere, {0, size_});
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
