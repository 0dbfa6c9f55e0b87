#pragma once

#include <optional>
#include <vector>

#include "core/arithmetic.h"
#include "core/token_rows.h"
#include "ops/rope/call.h"

namespace gatherops::rotary {

/// q or k: for each token, a matrix [heads, D].
struct Heads {
  TokenRows input;
  MutableTokenRows output;
  bool in_place;
};

/// A Call as the host reads it, with its positions checked.
struct Problem {
  Index tokens;
  Index pairs;  ///< R / 2
  Heads q;
  std::optional<Heads> k;
  TokenRows cos;  ///< Rows of R / 2 numbers, or of R if per_channel.
  TokenRows sin;
  /// Each token's row of `cos` and `sin`. Without them, token t has row t.
  std::optional<std::vector<Index>> positions;
  RopeOptions options;

  [[nodiscard]] Index angle_row(Index token) const {
    return positions ? (*positions)[token] : token;
  }

  [[nodiscard]] double elements() const {
    return static_cast<double>(tokens * q.input.rows() * q.input.columns()) +
           (k ? static_cast<double>(tokens * k->input.rows() * k->input.columns()) : 0);
  }
};

}  // namespace gatherops::rotary
