// Every box against every box or point. A row of the output starts as zeros, and only the pairs
// whose envelopes meet reach the geometry.

#include <cstring>

#include "core/config.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "ops/boxes/call.h"
#include "ops/boxes/cpu/envelopes.h"

namespace gatherops::boxes {
namespace {

constexpr Index kWorkPerBox = 512;
constexpr Index kWorkPerTask = 1 << 16;

/// Calls `body(i)` for each i below `count`, where each costs about `work` multiply-adds.
template <class Body>
void for_each_row(const Context& context, Index count, Index work, const Body& body) {
  const int threads =
      useful_threads(context, static_cast<double>(count) * static_cast<double>(work));
  parallel_ranges(context, threads, count, task_size(ceil_div(kWorkPerTask, work)),
                  [&](int, Range range) {
                    for (Index i = range.begin; i < range.end; ++i) body(i);
                  });
}

struct BoxList {
  BoxList(const Context& context, const TensorView& view, BoxFormat format, double margin)
      : all{0, view.shape()[0]}, boxes(context, all.end), envelopes(context, all.end) {
    const Matrix table(view);
    for_each_row(context, all.end, kWorkPerBox, [&](Index row) {
      boxes[row] = box_at(table, row, format);
      envelopes.set(row, envelope_of(boxes[row], margin));
    });
  }

  Range all;
  Scratch<Box> boxes;
  Envelopes envelopes;
};

void zero_row(const MutableTensorView& view, const Matrix& matrix, Index row) {
  const Index size = size_of(view.dtype());
  const Index columns = view.shape()[1];
  if (view.strides()[1] == 1) {
    std::memset(matrix.at<std::byte>(row), 0, columns * size);
    return;
  }
  for (Index c = 0; c < columns; ++c) std::memset(matrix.at<std::byte>(row, c), 0, size);
}

}  // namespace

void box_overlap_simd(const Context& context, const OverlapCall& call, const Config& /*config*/) {
  const Matrix a(call.a);
  const Matrix output(call.output);
  const Index rows = call.a.shape()[0];
  if (call.is_aligned) {
    const Matrix b(call.b);
    return for_each_row(context, rows, 3 * kWorkPerBox, [&](Index i) {
      output.set(
          overlap_of(box_at(a, i, call.format), box_at(b, i, call.format), call.divides_by_union),
          i);
    });
  }
  const BoxList b(context, call.b, call.format, 0);
  for_each_row(context, rows, 2 * kWorkPerBox + 8 * b.all.end, [&](Index i) {
    const Box box = box_at(a, i, call.format);
    zero_row(call.output, output, i);
    b.envelopes.any_meeting(envelope_of(box), b.all, [&](Index j) {
      output.set(overlap_of(box, b.boxes[j], call.divides_by_union), i, j);
      return false;
    });
  });
}

void box_contains_simd(const Context& context, const ContainsCall& call, const Config& /*config*/) {
  const BoxList list(context, call.boxes, call.format, call.margin);
  const Matrix points(call.points);
  const Matrix output(call.output);
  const bool wants_first = call.wants_first();
  for_each_row(context, call.points.shape()[0], 64 + 4 * list.all.end, [&](Index point) {
    if (wants_first) {
      *output.at<Index>(point) = -1;
    } else {
      zero_row(call.output, output, point);
    }
    const auto x = points.get<float>(point, 0);
    const auto y = points.get<float>(point, 1);
    list.envelopes.any_meeting({x, y, x, y}, list.all, [&](Index box) {
      if (!holds_point(list.boxes[box], points, point, call.format, call.margin)) return false;
      if (wants_first) {
        *output.at<Index>(point) = box;
      } else {
        *output.at<bool>(point, box) = true;
      }
      return wants_first;
    });
  });
}

}  // namespace gatherops::boxes
