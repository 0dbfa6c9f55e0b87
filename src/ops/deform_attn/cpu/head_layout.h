#pragma once

#include <vector>

#include "ops/deform_attn/problem.h"

namespace gatherops::deform {

/// The bordered kernels take heads of this many channels, and each level's points in such groups.
constexpr Index kBorderedChannels = 32;
constexpr int kBorderedGroup = 4;
/// A tile's points go through one level at a time, so that neighbouring queries share its pixels.
constexpr Index kBorderedPoints = 512;
/// From a pixel's number to its offset in bytes.
constexpr int kBorderedShift = 7;
static_assert(1 << kBorderedShift == kBorderedChannels * sizeof(float));

/// Where each pixel lies in a dense copy of one head. Everything else in the copy is zeros.
class HeadLayout {
 public:
  /// Some rows of pixels, `pitch` apart.
  struct Map {
    Index first_pixel;  ///< In S.
    Index height;
    Index width;
    Index start;
    Index pitch;
    Index end;  ///< Of the zeros that follow it.
  };

  /// One pixel of zeros, and then all of S.
  static HeadLayout plain(const Problem& problem);
  /// Zeros surround each level, so one offset finds all four corners of a point. At offset 0, all
  /// four are zeros. There is a map for each level, none of which may be empty.
  static HeadLayout bordered(const Problem& problem);

  [[nodiscard]] const std::vector<Map>& maps() const { return maps_; }
  [[nodiscard]] Index size() const { return maps_.back().end; }

  /// Calls `body(run, start, zeros)` for each run of `pixels` that lies together, from `start` on.
  /// The zeros that follow a run count as its own.
  template <class Body>
  void for_each_run(Range pixels, const Body& body) const {
    for (const Map& map : maps_) {
      const Range own =
          intersect(pixels, {map.first_pixel, map.first_pixel + map.height * map.width});
      for (Index pixel = own.begin; pixel < own.end;) {
        const Index row = (pixel - map.first_pixel) / map.width;
        const Index row_end = map.first_pixel + (row + 1) * map.width;
        const Range run{pixel, std::min(row_end, own.end)};
        const Index start = map.start + row * map.pitch + map.width - (row_end - pixel);
        const Index next = row + 1 == map.height ? map.end : map.start + (row + 1) * map.pitch;
        body(run, start, run.end == row_end ? next - start - run.size() : 0);
        pixel = run.end;
      }
    }
  }

 private:
  std::vector<Map> maps_;
};

}  // namespace gatherops::deform
