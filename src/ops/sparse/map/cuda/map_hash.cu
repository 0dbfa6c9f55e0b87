// Kernel maps from hash tables, with the same contents as the CPU's. Neighbours and outputs are
// found first. After the one wait, the sorts then take only the bits that vary, and each output
// once. Inputs that come sorted, as one layer's outputs do to the next, are not sorted again.

#include <bit>
#include <utility>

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
  int shift;    ///< Moves an unbounded grid's origin to the middle, by a multiple of the stride.
  int margin;   ///< Keeps its inputs so far from the edges that no output is cut off.
  Index pitch;  ///< In the inputs' grid, which is padded so that no edge needs a test.
};

/// A count that starts as all ones, so that one memset prepares it together with the sets.
struct Tally {
  int less_one;

  /// Returns the count from before.
  GATHEROPS_DEVICE int add(int count) { return take_tickets(&less_one, count) + 1; }
  [[nodiscard]] constexpr int count() const { return less_one + 1; }
};

/// It starts as all ones.
struct Survey {
  Bounds bounds;
  Tally pairs;
  Tally outputs;
  unsigned are_inside;
  unsigned are_sorted;
};

struct Search {
  std::array<SpatialAxis, kMaxAxes> axes;
  int axis_count;
  bool submanifold;
  bool keep_repeats;
  bool is_promised_sorted;
  int mirrored_taps;  ///< The first so many take the opposite taps' pairs, turned around.
  int taps;
  int rows;
  Index cells;  ///< Of one sample's padded grid.
  Index max_samples;
  int chunks;
  Divisor row_blocks;
  View<2> given;
  View<2> coords;
  Survey* survey;
  SiteSet inputs;         ///< Null where no input is looked up.
  unsigned* lowest_rows;  ///< For each slot of `inputs`.
  Keyed rows_by_site;
  SiteSet outputs;
  Keyed slots_by_site;  ///< The outputs, as they were found.
  /// [taps, rows]: the input row that an output reads, in a submanifold map; otherwise the slot of
  /// the output that an input reaches; or -1.
  int* partners;
  Tally* tap_pairs;
  Tally* chunk_pairs;  ///< [taps, chunks], first for the rows in their given order.
  Alarm alarm;
};

/// -1 outside the grid.
GATHEROPS_DEVICE Index site_of(const Search& s, int row) {
  const Index batch = s.given.index(row, 0);
  if (batch < 0 || batch >= s.max_samples) return -1;
  Index site = batch * s.cells;
  for (int i = 0; i < s.axis_count; ++i) {
    const SpatialAxis& axis = s.axes[i];
    const Index at = s.given.index(row, i + 1);
    if (at < axis.margin - axis.shift || at >= axis.in_size - axis.margin - axis.shift) return -1;
    site += (at + axis.shift + axis.padding) * axis.pitch;
  }
  return site;
}

/// Copies the rows, and notes what the host and the sort need. Whole warps call it.
GATHEROPS_DEVICE void survey_row(const Search& s, int row, Index site) {
  copy_and_measure(s.given, s.coords, row, s.rows, s.axis_count + 1, s.survey->bounds);
  const bool exists = row < s.rows;
  if (exists) {
    s.rows_by_site.keys[row] = site;
    s.rows_by_site.values[row] = row;
  }
  const bool any_outside = ballot(exists && site < 0) != 0;
  const bool any_unsorted = ballot(exists && row > 0 && site_of(s, row - 1) >= site) != 0;
  if (thread_index() % kWarp != 0) return;
  if (any_outside) atomic_and(&s.survey->are_inside, 0);
  if (any_unsorted) atomic_and(&s.survey->are_sorted, 0);
  if (s.is_promised_sorted && (any_outside || any_unsorted)) s.alarm.raise(Rule::kSortedSites);
}

__global__ void insert_kernel(const __grid_constant__ Search s) {
  const auto row = static_cast<int>(global_thread());
  const Index site = row < s.rows ? site_of(s, row) : -1;
  bool is_new = false;
  if (site >= 0)
    atomic_min(s.lowest_rows + s.inputs.insert(site, is_new), static_cast<unsigned>(row));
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
    int at = static_cast<int>(s.given.index(row, i + 1)) + axis.shift + axis.padding -
             axis.kernel.take_remainder(tap) * axis.dilation;
    if (at < 0 || axis.stride.take_remainder(at) != 0 || at >= axis.out_size) return kNoSite;
    output += at * pitch;
    pitch *= axis.out_size;
  }
  const bool has_pairs = s.keep_repeats || std::cmp_equal(s.lowest_rows[s.inputs.find(site)], row);
  return has_pairs ? output + s.given.index(row, 0) * pitch : kNoSite;
}

struct BlockCounts {
  int pairs;
  int outputs;
  int first_output;
};

/// A thread takes one tap of one row.
__global__ void look_up_kernel(const __grid_constant__ Search s) {
  auto& shared = *reinterpret_cast<BlockCounts*>(shared_memory());
  int tap = block_index();
  const int row = s.row_blocks.take_remainder(tap) * kPlainThreads + thread_index();
  if (thread_index() == 0) shared = {};
  const Index site = row < s.rows ? site_of(s, row) : -1;
  if (tap == 0) survey_row(s, row, site);
  int partner = -1;
  Site output = kNoSite;
  bool is_new = false;
  if (site >= 0 && s.submanifold) partner = neighbour_of(s, row, tap, site);
  if (site >= 0 && !s.submanifold) output = reached_by(s, row, tap, site);
  if (output != kNoSite) partner = s.outputs.insert(output, is_new);
  if (row < s.rows) s.partners[Index{tap} * s.rows + row] = partner;

  sync_block();
  const int pairs = count_bits(ballot(partner >= 0));
  if (thread_index() % kWarp == 0) atomic_add(&shared.pairs, pairs);
  const int place = is_new ? take_tickets(&shared.outputs, 1) : 0;
  sync_block();
  if (thread_index() == 0 && shared.pairs > 0) {
    s.survey->pairs.add(shared.pairs);
    s.tap_pairs[tap].add(shared.pairs);
    s.chunk_pairs[tap * s.chunks + row / kChunk].add(shared.pairs);
    if (shared.outputs > 0) shared.first_output = s.survey->outputs.add(shared.outputs);
  }
  sync_block();
  if (!is_new) return;
  s.slots_by_site.keys[shared.first_output + place] = static_cast<Index>(output);
  s.slots_by_site.values[shared.first_output + place] = partner;
}

/// Turns the partners into each tap's pairs, in order of position.
struct Listing : Search {
  const Index* order;  ///< Null if the rows came sorted.
  Keyed sorted_outputs;
  int output_count;
  Row* positions;    ///< Of each partner. Null if it is its own.
  Index spare_room;  ///< The lists' length, if that is more than the pairs.
  Index* tap_starts;
  Row* in_order;
  Row* out_order;
  View<2> out_coords;
  Row* own;
  Row* other;

  [[nodiscard]] GATHEROPS_DEVICE int row_at(int position) const {
    return order != nullptr ? static_cast<int>(order[position]) : position;
  }

  /// Those of this thread's run of positions.
  [[nodiscard]] GATHEROPS_DEVICE std::array<int, kItems> partners_from(int tap, int first) const {
    std::array<int, kItems> found;
    GATHEROPS_UNROLL
    for (int i = 0; i < kItems; ++i)
      found[i] = first + i < rows ? partners[Index{tap} * rows + row_at(first + i)] : -1;
    return found;
  }
};

GATHEROPS_DEVICE int count_present(const std::array<int, kItems>& partners) {
  int count = 0;
  GATHEROPS_UNROLL
  for (const int partner : partners) count += partner >= 0 ? 1 : 0;
  return count;
}

/// Writes the partners' positions, and the outputs. For rows that were sorted here, a block also
/// counts the pairs of one chunk again.
__global__ void place_kernel(const __grid_constant__ Listing l) {
  const Index i = global_thread();
  if (l.submanifold && i < l.rows) l.positions[l.order[i]] = static_cast<Row>(i);
  if (i < l.output_count) {
    l.positions[l.sorted_outputs.values[i]] = l.out_order[i] = static_cast<Row>(i);
    Index site = l.sorted_outputs.keys[i];
    for (int column = l.axis_count; column > 0; --column) {
      const SpatialAxis& axis = l.axes[column - 1];
      store_index(l.out_coords, i, column, site % axis.out_size - axis.shift / axis.stride.value());
      site /= axis.out_size;
    }
    store_index(l.out_coords, i, 0, site);
  }
  if (l.order == nullptr || block_index() >= l.taps * l.chunks) return;
  const int first = block_index() % l.chunks * kChunk + thread_index() * kItems;
  const int own = count_present(l.partners_from(block_index() / l.chunks, first));
  const int total = sum_before(own, reinterpret_cast<int*>(shared_memory())) + own;
  if (thread_index() == kPlainThreads - 1) l.chunk_pairs[block_index()] = {total - 1};
}

/// Each block adds up the counts before it for itself, which saves a scan.
__global__ void list_kernel(const __grid_constant__ Listing l) {
  auto* const totals = reinterpret_cast<int*>(shared_memory());
  const int tap = block_index() / l.chunks;
  const int chunk = block_index() % l.chunks;
  int earlier = 0;
  for (int i = thread_index() % kWarp; i < tap; i += kWarp) earlier += l.tap_pairs[i].count();
  for (int i = thread_index() % kWarp; i < chunk; i += kWarp)
    earlier += l.chunk_pairs[block_index() - chunk + i].count();
  earlier = sum_of_warp(earlier);
  if (chunk == 0 && thread_index() == 0) {
    if (tap == 0) l.tap_starts[0] = 0;
    l.tap_starts[tap + 1] = earlier + l.tap_pairs[tap].count();
  }
  const int first = chunk * kChunk + thread_index() * kItems;
  const std::array<int, kItems> partners = l.partners_from(tap, first);
  int pair = earlier + sum_before(count_present(partners), totals);
  Row* const own = tap < l.mirrored_taps ? l.other : l.own;
  Row* const other = tap < l.mirrored_taps ? l.own : l.other;
  GATHEROPS_UNROLL
  for (int i = 0; i < kItems; ++i) {
    const int position = first + i;
    if (position >= l.rows) break;
    if (tap == 0) l.in_order[position] = l.row_at(position);
    if (partners[i] >= 0) {
      own[pair] = position;
      other[pair++] = l.positions != nullptr ? l.positions[partners[i]] : partners[i];
    } else if (l.spare_room > 0) {
      const Index spare = l.spare_room - 1 - (Index{tap} * l.rows + position - pair);
      own[spare] = other[spare] = 0;
    }
  }
}

SpatialAxis spatial_axis(const Axis& axis, int axis_count, Index pitch) {
  const Index cube = hashed_cube_side(axis_count);
  const Index in_size = axis.bounded ? axis.in_size : cube - 2 * axis.padding;
  return {.in_size = static_cast<int>(in_size),
          .out_size = static_cast<int>(axis.bounded ? axis.out_size : ceil_div(cube, axis.stride)),
          .padding = static_cast<int>(axis.padding),
          .dilation = static_cast<int>(axis.dilation),
          .kernel = static_cast<int>(axis.kernel),
          .stride = static_cast<int>(axis.stride),
          .shift = static_cast<int>(axis.bounded ? 0 : in_size / 2 / axis.stride * axis.stride),
          .margin = static_cast<int>(axis.bounded ? 0 : axis.reach()),
          .pitch = pitch};
}

/// Gives the search all its memory that starts as all ones, from one memset.
void add_tables(Queue& queue, Search& s, Index max_outputs) {
  const auto bits_for = [](Index slots) {
    return std::max(4, static_cast<int>(std::bit_width(static_cast<Site>(slots))));
  };
  s.inputs.bits = bits_for(Index{3} * s.rows);
  s.outputs.bits = bits_for(max_outputs + max_outputs / 4);
  const Index in_slots = s.submanifold || !s.keep_repeats ? Index{1} << s.inputs.bits : 0;
  const Index out_slots = s.submanifold ? 0 : Index{1} << s.outputs.bits;
  const Index bytes = (in_slots + out_slots) * sizeof(Site) + sizeof(Survey) +
                      in_slots * sizeof(unsigned) + Index{s.taps} * (s.chunks + 1) * sizeof(Tally);
  auto* const sites = reinterpret_cast<Site*>(queue.scratch<std::byte>(bytes));
  static_assert(Bounds::kStart == 0xFF);
  fill(sites, 0xFF, bytes, queue.context().stream);
  s.inputs.sites = in_slots > 0 ? sites : nullptr;
  s.outputs.sites = sites + in_slots;
  s.survey = reinterpret_cast<Survey*>(sites + in_slots + out_slots);
  s.lowest_rows = reinterpret_cast<unsigned*>(s.survey + 1);
  s.tap_pairs = reinterpret_cast<Tally*>(s.lowest_rows + in_slots);
  s.chunk_pairs = s.tap_pairs + s.taps;
}

Search new_search(Queue& queue, const MapCall& call) {
  const MapProblem& problem = call.problem;
  const Index rows = problem.rows();
  const Index max_outputs = problem.submanifold ? 0 : rows * problem.most_pairs_each();
  Search s{};
  s.axis_count = problem.columns - 1;
  s.submanifold = problem.submanifold;
  s.taps = static_cast<int>(element_count(problem.kernel_size));
  s.keep_repeats = problem.keep_repeats;
  s.mirrored_taps = problem.submanifold && problem.keep_repeats ? s.taps / 2 : 0;
  s.rows = static_cast<int>(rows);
  s.cells = 1;
  for (int i = s.axis_count - 1; i >= 0; --i) {
    s.axes[i] = spatial_axis(problem.axes[i + 1], s.axis_count, s.cells);
    s.cells *= s.axes[i].in_size + Index{2} * s.axes[i].padding;
  }
  s.max_samples = (Index{1} << kMaxKeyBits) / s.cells;
  // Without a wait there is no falling back, so every batch index must fit.
  s.is_promised_sorted = call.is_sorted && s.submanifold && problem.axes[1].bounded &&
                         call.coords.dtype() == DType::kInt32 && s.max_samples > kMaxRows;
  s.chunks = static_cast<int>(ceil_div(rows, kChunk));
  s.row_blocks = static_cast<int>(ceil_div(rows, kPlainThreads));
  s.given = call.coords;
  s.coords = MutableTensorView(problem.coords);
  add_tables(queue, s, max_outputs);
  s.rows_by_site = {queue.scratch<Index>(rows), queue.scratch<Index>(rows)};
  s.slots_by_site = {queue.scratch<Index>(max_outputs), queue.scratch<Index>(max_outputs)};
  s.partners = queue.scratch<int>(rows * s.taps);
  s.alarm = queue.alarm();
  return s;
}

/// What the listing needs to know.
struct Sizes {
  Index samples;
  Index pairs;
  Index outputs;
  bool are_sorted;
};

FoundPairs list_pairs(Queue& queue, const Search& s, const Sizes& sizes) {
  FoundPairs found{queue.result(DType::kInt64, {s.taps + 1}), queue.result(DType::kInt32, {s.rows}),
                   queue.result(DType::kInt32, {sizes.pairs}),
                   queue.result(DType::kInt32, {sizes.pairs})};
  const auto key_bits = [&](Index cells) {
    return static_cast<int>(std::bit_width(static_cast<Site>(sizes.samples * cells - 1)));
  };
  Listing l{s};
  if (!sizes.are_sorted)
    l.order = sort_by_key(queue, s.rows_by_site, s.rows, key_bits(s.cells)).values;
  if (s.submanifold) {
    l.positions = queue.scratch<Row>(sizes.are_sorted ? 0 : s.rows);
  } else {
    Index out_cells = 1;
    for (int i = 0; i < s.axis_count; ++i) out_cells *= s.axes[i].out_size;
    l.sorted_outputs = sort_by_key(queue, s.slots_by_site, sizes.outputs, key_bits(out_cells));
    l.output_count = static_cast<int>(sizes.outputs);
    l.positions = queue.scratch<Row>(Index{1} << s.outputs.bits);
    l.out_order =
        data_of<Row>(found.out_order.emplace(queue.result(DType::kInt32, {sizes.outputs})));
    l.out_coords = MutableTensorView(
        found.out_coords.emplace(queue.result(s.given.dtype, {sizes.outputs, s.axis_count + 1})));
  }
  l.spare_room = s.is_promised_sorted ? sizes.pairs : 0;
  l.tap_starts = data_of<Index>(found.tap_starts);
  l.in_order = data_of<Row>(found.in_order);
  l.own = data_of<Row>(s.submanifold ? found.out_positions : found.in_positions);
  l.other = data_of<Row>(s.submanifold ? found.in_positions : found.out_positions);

  const Grid lists{Index{s.taps} * s.chunks, kPlainThreads, kWarp * sizeof(int)};
  Grid places = lists;
  places.blocks = ceil_div(sizes.outputs, kPlainThreads);
  if (!sizes.are_sorted)
    places.blocks = std::max<Index>({places.blocks, lists.blocks, s.row_blocks.value()});
  queue.launch(place_kernel, places, l);
  queue.launch(list_kernel, lists, l);
  return found;
}

}  // namespace hashed

/// Waits for the stream once, unless the sites are promised to be sorted.
FoundPairs map_hash(Queue& queue, const MapCall& call, const Config& config) {
  using namespace hashed;  // NOLINT(google-build-using-namespace)
  const Search s = new_search(queue, call);
  if (s.inputs.sites != nullptr) queue.launch(insert_kernel, threads_for(s.rows), s);
  queue.launch(look_up_kernel,
               {Index{s.taps} * s.row_blocks.value(), kPlainThreads, sizeof(BlockCounts)}, s);
  if (s.is_promised_sorted)
    return list_pairs(
        queue, s,
        {.samples = 0, .pairs = Index{s.rows} * s.taps, .outputs = 0, .are_sorted = true});

  hashed::Survey survey{};
  copy_and_wait(&survey, s.survey, sizeof(survey), queue.context().stream);
  call.check_box(survey.bounds.box(s.axis_count + 1));
  if (survey.are_inside == 0) return map_cuda(queue, call, config);
  return list_pairs(queue, s,
                    {.samples = survey.bounds.extent(0).high + 1,
                     .pairs = survey.pairs.count(),
                     .outputs = survey.outputs.count(),
                     .are_sorted = survey.are_sorted != 0});
}

}  // namespace gatherops::sparse
