#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/scratch.h"
#include "ops/sparse/lookup/call.h"

namespace gatherops::sparse {

/// A scatter's entries, grouped by the rows that they go to, and in order within each.
class GroupedTerms {
 public:
  struct Term {
    Row target;
    Row entry;
  };

  GroupedTerms(const Context& context, const ScatterCall& call);

  [[nodiscard]] Index size() const { return size_; }
  const Term& operator[](Index position) const { return terms_[position]; }

  /// The first position within `range` whose target is at least `target`.
  [[nodiscard]] Index first_for(Index target, Range range) const {
    const std::span part(terms_.data() + range.begin, range.size());
    return range.begin + (std::ranges::lower_bound(part, target, {}, &Term::target) - part.begin());
  }

  /// The pieces of every row that has more than kPieceTerms terms, in order.
  [[nodiscard]] std::vector<Range> pieces() const;

 private:
  Scratch<Term> terms_;
  Index size_;
};

}  // namespace gatherops::sparse
