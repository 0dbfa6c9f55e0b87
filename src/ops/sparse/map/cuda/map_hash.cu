// Kernel maps from hash tables, with the same contents as the CPU's. Neighbours and outputs are
// found first. After the one wait, the sorts then take only the bits that vary, and each output
// once.

#include <bit>

#include "core/divisor.h"
#include "core/views.h"
#include "cuda/block_sort.h"
#include "cuda/sort.h"
#include "ops/sparse/map/cuda/bounding_box.h"
#include "ops/sparse/map/cuda/choose.h"

namespace gatherops::sparse {
namespace hashed {

using Site = unsigned long long;  // A cell's place in its grid. It is the type that atomics take.
constexpr Site kNoSite = ~Site{0};
constexpr Index kMaxBatch = Index{1} << (kMaxKeyBits - kMaxHashedCellBits);
constexpr int kItems = 8;
constexpr int kChunk = kPlainThreads * kItems;

/// It starts as all ones. Eight neighbours along the last axis share 64 bytes, and probe alike.
struct SiteSet {
  Site* sites;
  int bits;

  [[nodiscard]] GATHEROPS_DEVICE unsigned first_slot(Site site) const {
    const auto mixed = static_cast<unsigned>((site >> 3) * 0x9E3779B97F4A7C15ULL >> 32);
    return (mixed >> (32 - bits)) ^ (static_cast<unsigned>(site) & 7);
  }
  [[nodiscard]] GATHEROPS_DEVICE unsigned next_slot(unsigned slot) const {
    return (slot + 9) & ((1U << bits) - 1);
  }

  GATHEROPS_DEVICE int insert(Site site, bool& is_new) const {
    for (unsigned slot = first_slot(site);; slot = next_slot(slot)) {
      const Site other = atomic_swap_if(sites + slot, kNoSite, site);
      is_new = other == kNoSite;
      if (is_new || other == site) return static_cast<int>(slot);
    }
  }

  /// Its slot, or -1.
  [[nodiscard]] GATHEROPS_DEVICE int find(Site site) const {
    for (unsigned slot = first_slot(site);; slot = next_slot(slot)) {
      const Site other = sites[slot];
      if (other == site) return static_cast<int>(slot);
      if (other == kNoSite) return -1;
    }
  }
};

struct SpatialAxis {
  int in_size;
  int out_size;
  int padding;
  int dilation;
  Divisor kernel;
  Divisor stride;
  Index pitch;  ///< In the inputs' grid, which is padded so that no edge needs a test.
};

struct Counts {
  int pairs;
  int outputs;
};

struct Survey {
  Bounds bounds;
  Counts counts;
};

struct Search {
  std::array<SpatialAxis, kMaxAxes> axes;
  int axis_count;
  bool submanifold;
  bool keep_repeats;
  int mirrored_taps;  ///< The first so many take the opposite taps' pairs, turned around.
  int taps;
  int rows;
  Index cells;  ///< Of one sample's padded grid.
  Divisor row_blocks;
  View<2> given;
  View<2> coords;
  Survey* survey;
  SiteSet inputs;
  unsigned* lowest_rows;  ///< For each slot of `inputs`.
  Keyed rows_by_site;     ///< A site of -1 is outside the grid.
  SiteSet outputs;
  Keyed slots_by_site;  ///< The outputs, as they were found.
  /// [taps, rows]: the input row that an output reads, in a submanifold map; otherwise the slot of
  /// the output that an input reaches; or -1.
  int* partners;
};

__global__ void insert_kernel(const __grid_constant__ Search s) {
  copy_and_measure(s.given, s.coords, s.rows, s.axis_count + 1, s.survey->bounds);
  const Index row = global_thread();
  if (row >= s.rows) return;
  if (row == 0) s.survey->counts = {};
  const Index batch = s.given.index(row, 0);
  bool inside = batch >= 0 && batch < kMaxBatch;
  Index site = inside ? batch * s.cells : 0;
  for (int i = 0; i < s.axis_count && inside; ++i) {
    const Index at = s.given.index(row, i + 1);
    inside = at >= 0 && at < s.axes[i].in_size;
    if (inside) site += (at + s.axes[i].padding) * s.axes[i].pitch;
  }
  s.rows_by_site.keys[row] = inside ? site : -1;
  s.rows_by_site.values[row] = row;
  bool is_new = false;
  if (inside) atomic_min(s.lowest_rows + s.inputs.insert(site, is_new), static_cast<unsigned>(row));
}

GATHEROPS_DEVICE int neighbour_of(const Search& s, int row, int tap, Index site) {
  if (tap == s.taps / 2) return row;
  if (tap < s.mirrored_taps) tap = s.taps - 1 - tap;
  for (int i = s.axis_count - 1; i >= 0; --i) {
    const SpatialAxis& axis = s.axes[i];
    site += (axis.kernel.take_remainder(tap) * axis.dilation - axis.padding) * axis.pitch;
  }
  const int slot = s.inputs.find(site);
  return slot < 0 ? -1 : static_cast<int>(s.lowest_rows[slot]);
}

/// The output that an input reaches through a tap, in the outputs' grid.
GATHEROPS_DEVICE Site reached_by(const Search& s, int row, int tap, Index site) {
  Index output = 0;
  Index pitch = 1;
  for (int i = s.axis_count - 1; i >= 0; --i) {
    const SpatialAxis& axis = s.axes[i];
    int at = static_cast<int>(s.coords.index(row, i + 1)) + axis.padding -
             axis.kernel.take_remainder(tap) * axis.dilation;
    if (at < 0 || axis.stride.take_remainder(at) != 0 || at >= axis.out_size) return kNoSite;
    output += at * pitch;
    pitch *= axis.out_size;
  }
  const bool has_pairs =
      s.keep_repeats || static_cast<int>(s.lowest_rows[s.inputs.find(site)]) == row;
  return has_pairs ? output + s.coords.index(row, 0) * pitch : kNoSite;
}

struct BlockCounts {
  Counts own;
  int first_output;
};

/// A thread takes one tap of one row.
__global__ void look_up_kernel(const __grid_constant__ Search s) {
  auto& shared = *reinterpret_cast<BlockCounts*>(shared_memory());
  int tap = block_index();
  const int row = s.row_blocks.take_remainder(tap) * kPlainThreads + thread_index();
  if (thread_index() == 0) shared.own = {};
  const Index site = row < s.rows ? s.rows_by_site.keys[row] : -1;
  int partner = -1;
  Site output = kNoSite;
  bool is_new = false;
  if (site >= 0 && s.submanifold) partner = neighbour_of(s, row, tap, site);
  if (site >= 0 && !s.submanifold) output = reached_by(s, row, tap, site);
  if (output != kNoSite) partner = s.outputs.insert(output, is_new);
  if (row < s.rows) s.partners[Index{tap} * s.rows + row] = partner;

  sync_block();
  const int pairs = count_bits(ballot(partner >= 0));
  if (thread_index() % kWarp == 0) atomic_add(&shared.own.pairs, pairs);
  const int place = is_new ? take_tickets(&shared.own.outputs, 1) : 0;
  sync_block();
  if (thread_index() == 0 && shared.own.pairs > 0) {
    atomic_add(&s.survey->counts.pairs, shared.own.pairs);
    if (shared.own.outputs > 0)
      shared.first_output = take_tickets(&s.survey->counts.outputs, shared.own.outputs);
  }
  sync_block();
  if (!is_new) return;
  s.slots_by_site.keys[shared.first_output + place] = static_cast<Index>(output);
  s.slots_by_site.values[shared.first_output + place] = partner;
}

/// Turns the partners into each tap's pairs, in order of position.
struct Listing {
  const int* partners;
  const Row* order;
  const Row* positions;  ///< Of each partner.
  int taps;
  int mirrored_taps;
  int rows;
  Divisor chunks;
  int* chunk_pairs;  ///< [taps, chunks]
  int* tap_pairs;    ///< [taps], zeros at first.
  Index* tap_starts;
  Row* own;
  Row* other;

  /// Those of this thread's run of positions.
  [[nodiscard]] GATHEROPS_DEVICE std::array<int, kItems> partners_from(int tap, int first) const {
    std::array<int, kItems> found;
    GATHEROPS_UNROLL
    for (int i = 0; i < kItems; ++i)
      found[i] = first + i < rows ? partners[Index{tap} * rows + order[first + i]] : -1;
    return found;
  }
};

GATHEROPS_DEVICE int count_present(const std::array<int, kItems>& partners) {
  int count = 0;
  GATHEROPS_UNROLL
  for (const int partner : partners) count += partner >= 0 ? 1 : 0;
  return count;
}

__global__ void count_kernel(const __grid_constant__ Listing l) {
  int tap = block_index();
  const int first = l.chunks.take_remainder(tap) * kChunk + thread_index() * kItems;
  const int own = count_present(l.partners_from(tap, first));
  const int total = sum_before(own, reinterpret_cast<int*>(shared_memory())) + own;
  if (thread_index() < kPlainThreads - 1) return;
  l.chunk_pairs[block_index()] = total;
  atomic_add(l.tap_pairs + tap, total);
}

/// Each block adds up the counts before it for itself, which saves a scan.
__global__ void list_kernel(const __grid_constant__ Listing l) {
  auto* const totals = reinterpret_cast<int*>(shared_memory());
  int tap = block_index();
  const int chunk = l.chunks.take_remainder(tap);
  int earlier = 0;
  for (int i = thread_index() % kWarp; i < tap; i += kWarp) earlier += l.tap_pairs[i];
  for (int i = thread_index() % kWarp; i < chunk; i += kWarp)
    earlier += l.chunk_pairs[block_index() - chunk + i];
  earlier = sum_of_warp(earlier);
  if (chunk == 0 && thread_index() == 0) {
    if (tap == 0) l.tap_starts[0] = 0;
    l.tap_starts[tap + 1] = earlier + l.tap_pairs[tap];
  }
  const int first = chunk * kChunk + thread_index() * kItems;
  const std::array<int, kItems> partners = l.partners_from(tap, first);
  int pair = earlier + sum_before(count_present(partners), totals);
  Row* const own = tap < l.mirrored_taps ? l.other : l.own;
  Row* const other = tap < l.mirrored_taps ? l.own : l.other;
  GATHEROPS_UNROLL
  for (int i = 0; i < kItems; ++i) {
    if (partners[i] < 0) continue;
    own[pair] = first + i;
    other[pair++] = l.positions[partners[i]];
  }
}

SiteSet new_set(Queue& queue, Index least_slots) {
  const int bits = std::max(4, static_cast<int>(std::bit_width(static_cast<Site>(least_slots))));
  Site* const sites = queue.scratch<Site>(Index{1} << bits);
  fill(sites, 0xFF, sizeof(Site) << bits, queue.context().stream);
  return {sites, bits};
}

Search new_search(Queue& queue, const MapCall& call) {
  const MapProblem& problem = call.problem;
  const Index rows = problem.rows();
  const Index most_outputs = problem.submanifold ? 0 : rows * problem.most_pairs_each();
  Search s{};
  s.axis_count = problem.columns - 1;
  s.submanifold = problem.submanifold;
  s.taps = static_cast<int>(element_count(problem.kernel_size));
  s.keep_repeats = problem.keep_repeats;
  s.mirrored_taps = problem.submanifold && problem.keep_repeats ? s.taps / 2 : 0;
  s.rows = static_cast<int>(rows);
  s.cells = 1;
  for (int i = s.axis_count - 1; i >= 0; --i) {
    const Axis& axis = problem.axes[i + 1];
    s.axes[i] = {static_cast<int>(axis.in_size),
                 static_cast<int>(axis.out_size),
                 static_cast<int>(axis.padding),
                 static_cast<int>(axis.dilation),
                 static_cast<int>(axis.kernel),
                 static_cast<int>(axis.stride),
                 s.cells};
    s.cells *= axis.in_size + 2 * axis.padding;
  }
  s.row_blocks = static_cast<int>(ceil_div(rows, kPlainThreads));
  s.given = call.coords;
  s.coords = MutableTensorView(problem.coords);
  s.survey = queue.scratch<Survey>(1);
  fill(s.survey, Bounds::kStart, sizeof(Survey), queue.context().stream);
  s.inputs = new_set(queue, 3 * rows);
  s.lowest_rows = queue.scratch<unsigned>(Index{1} << s.inputs.bits);
  fill(s.lowest_rows, 0xFF, sizeof(unsigned) << s.inputs.bits, queue.context().stream);
  s.rows_by_site = {queue.scratch<Index>(rows), queue.scratch<Index>(rows)};
  if (!problem.submanifold) s.outputs = new_set(queue, most_outputs + most_outputs / 4);
  s.slots_by_site = {queue.scratch<Index>(most_outputs), queue.scratch<Index>(most_outputs)};
  s.partners = queue.scratch<int>(rows * s.taps);
  return s;
}

/// Sorts both sides, writes their orders and the outputs' coordinates, and returns the position of
/// each partner.
const Row* place_sites(Queue& queue, const Search& s, Index samples, Index outputs,
                       const FoundPairs& found) {
  const auto bits_for = [&](Index cells) {
    return static_cast<int>(std::bit_width(static_cast<Site>(samples * cells - 1)));
  };
  Index out_cells = 1;
  for (int i = 0; i < s.axis_count; ++i) out_cells *= s.axes[i].out_size;
  const Index* const rows = sort_by_key(queue, s.rows_by_site, s.rows, bits_for(s.cells)).values;
  const Keyed sorted = sort_by_key(queue, s.slots_by_site, outputs, bits_for(out_cells));
  Row* const positions = queue.scratch<Row>(s.submanifold ? s.rows : Index{1} << s.outputs.bits);
  Row* const in_order = data_of<Row>(found.in_order);
  Row* const out_order = found.out_order ? data_of<Row>(*found.out_order) : nullptr;
  const View<2> coords =
      found.out_coords ? View<2>(MutableTensorView(*found.out_coords)) : View<2>();
  for_each(queue, std::max<Index>(s.rows, outputs), [=] __device__(Index i) {
    if (i < s.rows) in_order[i] = static_cast<Row>(rows[i]);
    if (s.submanifold) positions[rows[i]] = static_cast<Row>(i);
    if (i >= outputs) return;
    positions[sorted.values[i]] = out_order[i] = static_cast<Row>(i);
    Index site = sorted.keys[i];
    for (int axis = s.axis_count; axis > 0; --axis) {
      store_index(coords, i, axis, site % s.axes[axis - 1].out_size);
      site /= s.axes[axis - 1].out_size;
    }
    store_index(coords, i, 0, site);
  });
  return positions;
}

}  // namespace hashed

/// Waits for the stream once.
FoundPairs map_hash(Queue& queue, const MapCall& call, const Config& config) {
  using namespace hashed;  // NOLINT(google-build-using-namespace)
  const Search s = new_search(queue, call);
  queue.launch(insert_kernel, threads_for(s.rows), s);
  queue.launch(look_up_kernel,
               {Index{s.taps} * s.row_blocks.value(), kPlainThreads, sizeof(BlockCounts)}, s);
  hashed::Survey survey{};
  copy_and_wait(&survey, s.survey, sizeof(survey), queue.context().stream);
  call.check_box(survey.bounds.box(s.axis_count + 1));
  const Index samples = survey.bounds.extent(0).high + 1;
  if (samples > kMaxBatch) return map_cuda(queue, call, config);

  const auto [pairs, outputs] = survey.counts;
  FoundPairs found{queue.result(DType::kInt64, {s.taps + 1}), queue.result(DType::kInt32, {s.rows}),
                   queue.result(DType::kInt32, {pairs}), queue.result(DType::kInt32, {pairs})};
  if (!s.submanifold) {
    found.out_coords = queue.result(call.coords.dtype(), {outputs, s.axis_count + 1});
    found.out_order = queue.result(DType::kInt32, {outputs});
  }
  const Index chunks = ceil_div(s.rows, hashed::kChunk);
  const Listing listing{
      .partners = s.partners,
      .order = data_of<Row>(found.in_order),
      .positions = place_sites(queue, s, samples, outputs, found),
      .taps = s.taps,
      .mirrored_taps = s.mirrored_taps,
      .rows = s.rows,
      .chunks = static_cast<int>(chunks),
      .chunk_pairs = queue.scratch<int>(s.taps * chunks),
      .tap_pairs = queue.zeros<int>(s.taps),
      .tap_starts = data_of<Index>(found.tap_starts),
      .own = data_of<Row>(s.submanifold ? found.out_positions : found.in_positions),
      .other = data_of<Row>(s.submanifold ? found.in_positions : found.out_positions)};
  const Grid grid{s.taps * chunks, kPlainThreads, kWarp * sizeof(int)};
  queue.launch(count_kernel, grid, listing);
  queue.launch(list_kernel, grid, listing);
  return found;
}

}  // namespace gatherops::sparse
