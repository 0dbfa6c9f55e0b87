#pragma once

#include <algorithm>
#include <vector>

#include "core/matrix.h"
#include "ops/points/call.h"

namespace gatherops::points {

/// Clouds as the host reads them.
class HostClouds {
 public:
  explicit HostClouds(const Clouds& clouds)
      : table_(clouds.points),
        offsets_(clouds.offsets ? load_indices(*clouds.offsets)
                                : std::vector<Index>{0, clouds.rows()}) {}

  [[nodiscard]] Index count() const { return std::ssize(offsets_) - 1; }
  [[nodiscard]] Index rows() const { return offsets_.back(); }
  [[nodiscard]] Range rows_of(Index cloud) const { return {offsets_[cloud], offsets_[cloud + 1]}; }

  [[nodiscard]] Index cloud_of(Index row) const {
    return std::ranges::upper_bound(offsets_, row) - offsets_.begin() - 1;
  }

  /// Each cloud cut after `first` rows, and again each time that many have grown by `growth`.
  [[nodiscard]] HostClouds in_stages(Index first, Index growth) const {
    HostClouds staged = *this;
    staged.offsets_ = {0};
    for (Index cloud = 0; cloud < count(); ++cloud) {
      const Range all = rows_of(cloud);
      for (Index rows = first; rows < all.size(); rows *= growth)
        staged.offsets_.push_back(all.begin + rows);
      staged.offsets_.push_back(all.end);
    }
    return staged;
  }

  template <class Real>
  [[nodiscard]] Position<Real> at(Index row) const {
    return position_at<Real>(table_, row);
  }

 private:
  Matrix table_;
  std::vector<Index> offsets_;
};

}  // namespace gatherops::points
