// A stable counting sort into the cells of a grid, in Morton order, makes up to 11 levels of a tree
// in one pass. A cell that is still too full gets a grid of its own, over its own bounding box, so
// neither uneven density nor a stray point costs more than a pass.

#include "ops/points/cpu/forest.h"

#include <atomic>
#include <utility>
#include <vector>

#include "core/parallel.h"

namespace gatherops::points {
namespace {

constexpr int kMaxCellBits = 11;  // One write stream for each cell must fit the cache.
constexpr Index kMaxCells = Index{1} << kMaxCellBits;
/// Below this depth, runs are halved as they lie. That bounds the recursion on any input.
constexpr int kMaxSpatialDepth = 96;
constexpr Index kWorkPerPoint = 16;

using Cell = std::uint16_t;

template <class Real>
struct Record {
  Position<Real> at;
  Real row;  ///< The bits of a LaneRow.
};

template <class Real>
class Grid {
 public:
  /// Each bit of a cell's number halves the axis along which the cells are then longest.
  Grid(const BoundingBox<Real>& box, int bits) : low_(box.low), cells_(1 << bits) {
    std::array<double, 3> lengths{};
    for (int axis = 0; axis < 3; ++axis) lengths[axis] = double{box.high[axis]} - box.low[axis];
    std::array<double, 3> sides = lengths;
    std::array<int, kMaxCellBits> axis_of_bit{};
    for (int bit = bits - 1; bit >= 0; --bit) {
      axis_of_bit[bit] = static_cast<int>(std::ranges::max_element(sides) - sides.begin());
      sides[axis_of_bit[bit]] /= 2;
    }
    for (int axis = 0; axis < 3; ++axis) {
      Cell* const spread = spread_[axis].data();
      Index steps = 1;
      spread[0] = 0;
      for (int bit = 0; bit < bits; ++bit) {
        if (axis_of_bit[bit] != axis) continue;
        for (Index i = 0; i < steps; ++i) spread[steps + i] = spread[i] | (1 << bit);
        steps *= 2;
      }
      last_[axis] = static_cast<Real>(steps - 1);
      scale_[axis] = static_cast<Real>(lengths[axis] > 0 ? steps / lengths[axis] : 0);
    }
  }

  /// A point that is not finite gets the number after the last cell's.
  void find_cells(const Record<Real>* points, Index count, Cell* cells) const {
    constexpr Index kBatch = 64;
    for (const Range batch : Parts({0, count}, kBatch)) {
      const Record<Real>* const some = points + batch.begin;
      std::array<std::array<int, kBatch>, 3> steps;
      for (Index i = 0; i < batch.size(); ++i) {  // The compiler vectorises this loop.
        for (int axis = 0; axis < 3; ++axis) {
          const Real step = (some[i].at[axis] - low_[axis]) * scale_[axis];
          steps[axis][i] = static_cast<int>(std::min(last_[axis], step));
        }
      }
      for (Index i = 0; i < batch.size(); ++i) {
        const Cell cell =
            spread_[0][steps[0][i]] | spread_[1][steps[1][i]] | spread_[2][steps[2][i]];
        cells[batch.begin + i] = std::isnan(some[i].at[0]) ? cells_ : cell;
      }
    }
  }

 private:
  Position<Real> low_;
  Position<Real> scale_{};
  Position<Real> last_{};
  Cell cells_;
  std::array<std::array<Cell, kMaxCells>, 3> spread_;
};

}  // namespace

template <class Real>
class Forest<Real>::Builder {
 public:
  Builder(const Context& context, Forest& forest, LeafSizes leaf_sizes)
      : context_(context),
        forest_(forest),
        leaf_size_(leaf_sizes.below_a_root),
        root_size_(leaf_sizes.as_a_root),
        threads_(useful_threads(context, static_cast<double>(kWorkPerPoint * forest.rows_))),
        cells_(context, forest.rows_),
        workspaces_(context, threads_) {}

  /// Returns the number of nodes.
  Index build(const HostClouds& clouds) {
    load(clouds);
    size_ = clouds.count();
    for (Index cloud = 0; cloud < clouds.count(); ++cloud) {
      start_node(cloud, clouds.rows_of(cloud), 0);
      share_out(cloud, 0);
    }
    const std::vector<Subtree> tasks = deal_heaviest_first(subtrees_, threads_);
    parallel_for(context_, threads_, std::ssize(tasks), [&](int worker, Index task) {
      finish(tasks[task].node, tasks[task].depth, worker);
    });
    for (const Index node : upper_nodes_) join_children(forest_.nodes_[node]);
    return size_;
  }

 private:
  struct Subtree {
    Index cost;
    Index node;
    int depth;
  };

  struct alignas(64) Workspace {
    BoundingBox<Real> box;
    std::array<Row, kMaxCells + 1> places;
  };

  [[nodiscard]] Record<Real>* records(Index buffer, Index position) const {
    return reinterpret_cast<Record<Real>*>(forest_.numbers_at(buffer, position));
  }

  void load(const HostClouds& clouds) const {
    constexpr Real kNone = std::numeric_limits<Real>::quiet_NaN();
    Record<Real>* const to = records(0, 0);
    parallel_ranges(context_, threads_, clouds.rows(), task_size(4096), [&](int, Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Position<Real> at = clouds.at<Real>(row);
        to[row] = {is_finite(at) ? at : Position<Real>{kNone, kNone, kNone},
                   std::bit_cast<Real>(static_cast<LaneRow<Real>>(row))};
      }
    });
  }

  void start_node(Index index, Range positions, Row buffer) const {
    forest_.nodes_[index] = {.box = BoundingBox<Real>::empty(),
                             .lowest_row = kMaxRows,
                             .begin = static_cast<Row>(positions.begin),
                             .count = static_cast<Row>(positions.size()),
                             .buffer = buffer,
                             .children = 0};
  }

  void add_children(Node<Real>& node, Index middle) {
    node.children = size_.fetch_add(2, std::memory_order_relaxed);
    start_node(node.children, {node.begin, middle}, node.buffer);
    start_node(node.children + 1, {middle, Index{node.begin} + node.count}, node.buffer);
  }

  [[nodiscard]] bool fits_a_leaf(const Node<Real>& node, int depth) const {
    return node.count <= (depth == 0 ? root_size_ : leaf_size_);
  }

  /// Splits the largest nodes on all threads, and leaves the rest as subtrees for one thread each.
  void share_out(Index index, int depth) {
    Node<Real>& node = forest_.nodes_[index];
    const int parts = useful_threads(threads_, static_cast<double>(kWorkPerPoint * node.count));
    if (parts == 1 || fits_a_leaf(node, depth) ||
        node.count <= forest_.rows_ / (Index{4} * threads_)) {
      subtrees_.push_back({node.count, index, depth});
      return;
    }
    if (node.children == 0) split(node, depth, 0, parts);
    if (node.children == 0) return share_out(index, depth);
    share_out(node.children, depth + 1);
    share_out(node.children + 1, depth + 1);
    upper_nodes_.push_back(index);
  }

  void finish(Index index, int depth, int worker) {
    Node<Real>& node = forest_.nodes_[index];
    while (node.children == 0 && !fits_a_leaf(node, depth)) split(node, depth, worker, 1);
    if (node.children == 0) return make_leaf(node);
    finish(node.children, depth + 1, worker);
    finish(node.children + 1, depth + 1, worker);
    join_children(node);
  }

  void join_children(Node<Real>& node) const {
    for (const Index index : {node.children, node.children + 1}) {
      const Node<Real>& child = forest_.nodes_[index];
      node.box.include(child.box.low, child.box.high);
      node.lowest_row = std::min(node.lowest_row, child.lowest_row);
    }
  }

  void make_leaf(Node<Real>& node) const {
    const Record<Real>* const from = records(node.buffer, node.begin);
    node.buffer ^= 1;
    Real* const to = forest_.numbers_at(node.buffer, node.begin);
    const Index count = node.count;
    auto box = BoundingBox<Real>::empty();
    LaneRow<Real> lowest = kMaxRows;
    for (Index i = 0; i < count; ++i) {
      const Record<Real> record = from[i];
      box.include(record.at, record.at);
      lowest = std::min(lowest, std::bit_cast<LaneRow<Real>>(record.row));
      for (int axis = 0; axis < 3; ++axis) to[axis * count + i] = record.at[axis];
      to[3 * count + i] = record.row;
    }
    node.box = box;
    node.lowest_row = static_cast<Row>(lowest);
  }

  /// Gives a node children, or else drops some of its points for not being finite. It uses `parts`
  /// threads, and as many workspaces from `first` on.
  [[gnu::noinline]] void split(Node<Real>& node, int depth, int first, int parts) {
    const Index count = node.count;
    const Record<Real>* const from = records(node.buffer, node.begin);
    const auto for_each_part = [&, size = ceil_div(count, parts)](const auto& body) {
      parallel_for(context_, parts, parts, [&](int, Index part) {
        body(workspaces_[first + part], nth_range(part, size, count));
      });
    };

    for_each_part([from](Workspace& own, Range part) {
      auto box = BoundingBox<Real>::empty();
      for (Index i = part.begin; i < part.end; ++i) box.include(from[i].at, from[i].at);
      own.box = box;
    });
    auto box = BoundingBox<Real>::empty();
    for (int i = first; i < first + parts; ++i) {
      box.include(workspaces_[i].box.low, workspaces_[i].box.high);
    }
    if (box.low == box.high || depth > kMaxSpatialDepth) return halve(node);

    const int bits = std::clamp<int>(std::bit_width<std::uint64_t>(count / 4), 1, kMaxCellBits);
    const Index cells = Index{1} << bits;
    const Grid<Real> grid(box, bits);
    Cell* const cell_of = &cells_[node.begin];
    for_each_part([&grid, cells, cell_of, from](Workspace& own, Range part) {
      std::fill_n(own.places.begin(), cells + 1, 0);
      grid.find_cells(from + part.begin, part.size(), cell_of + part.begin);
      for (Index i = part.begin; i < part.end; ++i) ++own.places[cell_of[i]];
    });
    std::array<Row, kMaxCells + 1> starts;
    Row total = node.begin;
    for (Index cell = 0; cell <= cells; ++cell) {
      const Row start = starts[cell] = total;
      for (int i = first; i < first + parts; ++i) {
        total += std::exchange(workspaces_[i].places[cell], total);
      }
      // Only a box whose size overflows or underflows leaves all its points in one cell.
      if (total - start == count && cell < cells) return halve(node);
    }
    node.buffer ^= 1;
    for_each_part([cell_of, from, to = records(node.buffer, 0)](Workspace& own, Range part) {
      for (Index i = part.begin; i < part.end; ++i) to[own.places[cell_of[i]]++] = from[i];
    });
    node.count = starts[cells] - node.begin;
    divide(node, starts.data(), cells);
  }

  /// Makes the levels above a run of cells, which begin at `starts`.
  void divide(Node<Real>& node, const Row* starts, Index cells) {
    for (Index half = cells / 2; half > 0 && node.count > leaf_size_; half /= 2) {
      if (starts[half] == starts[0]) {
        starts += half;
      } else if (starts[half] != starts[2 * half]) {
        add_children(node, starts[half]);
        divide(forest_.nodes_[node.children], starts, half);
        divide(forest_.nodes_[node.children + 1], starts + half, half);
        return;
      }
    }
  }

  /// Equal points lie in row order, so a search can skip the halves with the higher rows.
  void halve(Node<Real>& node) {
    if (node.count <= leaf_size_) return;
    add_children(node, node.begin + node.count / 2);
    halve(forest_.nodes_[node.children]);
    halve(forest_.nodes_[node.children + 1]);
  }

  const Context& context_;
  Forest& forest_;
  Index leaf_size_;
  Index root_size_;
  int threads_;
  Scratch<Cell> cells_;
  Scratch<Workspace> workspaces_;
  std::vector<Subtree> subtrees_;
  std::vector<Index> upper_nodes_;  // Children come before their parents.
  std::atomic<Index> size_ = 0;
};

// At worst each leaf has one point. Nodes are taken from the front, so the rest is never touched.
template <class Real>
Forest<Real>::Forest(const Context& context, const HostClouds& clouds, LeafSizes leaf_sizes)
    : rows_(clouds.rows()),
      numbers_(context, 8 * rows_ + kPadding),
      nodes_(context, clouds.count() + (leaf_sizes.as_a_root < rows_ ? 2 * rows_ : 0)) {
  size_ = Builder(context, *this, leaf_sizes).build(clouds);
}

template class Forest<float>;
template class Forest<double>;

}  // namespace gatherops::points
