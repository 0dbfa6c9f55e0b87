#include <algorithm>
#include <numeric>

#include "conformance/harness.h"
#include "conformance/random.h"
#include "core/element.h"
#include "core/text.h"
#include "gatherops/deform_attn.h"

namespace gatherops::conformance {
namespace {

struct Sizes {
  Index batch = 1;
  Index queries = 9;
  Index heads = 2;
  Index channels = 32;
  std::vector<Index> sides = {6, 7, 3, 4};  // H and W of each level.
  std::vector<Index> points = {4, 4};
  std::optional<DType> half{};  // In place of a drawn one.

  [[nodiscard]] Index levels() const { return std::ssize(points); }
};

/// Sizes at which other kernels have gone wrong, and those that reach each plan of ours.
const std::vector<Sizes>& chosen_sizes() {
  static const std::vector<Sizes> sizes = {
      {.channels = 64},
      {.queries = 3, .heads = 1, .channels = 769},
      {.queries = 3, .heads = 1, .channels = 1024},
      {.queries = 2, .heads = 1, .channels = 2048},
      {.queries = 3, .channels = 5, .points = {150, 150}},
      // One head over many threads: packed, with dense sums; then in place, with sparse sums.
      {.queries = 500, .heads = 1, .sides = {14, 19, 7, 10, 4, 5}, .points = {4, 4, 4}},
      {.queries = 90, .heads = 1, .channels = 48, .sides = {40, 50, 20, 25}, .points = {3, 6}},
      // Packed on one thread, in place on many.
      {.queries = 400, .heads = 1, .sides = {30, 30}, .points = {8}},
      {.queries = 300, .heads = 5, .channels = 16, .sides = {12, 12}, .points = {2}},
      {.batch = 0},
      {.queries = 0},
      {.heads = 0},
      {.channels = 0},
      {.points = {0, 0}},
      {.sides = {}, .points = {}},
      {.sides = {0, 3, 5, 0}},
      {.sides = {0, 3, 4, 4, 2, 2}, .points = {2, 0, 3}},
      // More levels than a GPU kernel's arguments hold.
      {.channels = 4, .sides = std::vector<Index>(34, 2), .points = std::vector<Index>(17, 1)},
  };
  return sizes;
}

Sizes random_sizes(Random& random) {
  Sizes sizes{.batch = random.integer(1, 2),
              .queries = random.integer(1, random.pick({4, 40})),
              .heads = random.integer(1, 3),
              .channels = random.chance(0.5) ? random.integer(1, 120) : random.pick({8, 16, 32}),
              .sides = {},
              .points = {}};
  const Index longest_side = random.pick({3, 8, 20});
  const Index shared_points = random.pick({0, 1, 2, 4, 4, 8});
  for (Index level = random.integer(1, 5); level > 0; --level) {
    sizes.sides.push_back(random.integer(1, longest_side));
    sizes.sides.push_back(random.integer(1, longest_side));
    sizes.points.push_back(shared_points > 0 ? shared_points : random.integer(0, 6));
  }
  return sizes;
}

/// Sizes that a GPU's dense kernels take, beginning with those that reach each of their plans.
Sizes dense_sizes(int index, Random& random) {
  static const std::vector<Sizes> chosen = {
      // Queries for pixels, in bands, and in several chunks.
      {.queries = 19 * 27 + 5 * 3, .heads = 2, .sides = {19, 27, 5, 3}},
      // Sorted queries, and a crowded level whose tiles are sorted in several rounds.
      {.queries = 350, .heads = 3, .channels = 16, .sides = {9, 40, 1, 1}, .points = {1, 7}},
      // Several strips to a level.
      {.batch = 2, .queries = 20, .heads = 1, .channels = 16, .sides = {48, 50}, .points = {2}},
      // Several passes over a row, unless it is fused.
      {.queries = 5, .heads = 9, .points = {30, 11}},
      // One group of lanes to a row.
      {.channels = 16, .sides = {5, 4}, .points = {2}, .half = DType::kFloat16},
      {.channels = 16, .sides = {5, 4}, .points = {2}, .half = DType::kBFloat16},
  };
  if (index < std::ssize(chosen)) return chosen[index];
  Sizes sizes = random_sizes(random);
  sizes.channels = random.pick({16, 32});
  sizes.sides.resize(2 * std::min<Index>(sizes.levels(), 4));
  sizes.points.resize(sizes.sides.size() / 2);
  for (Index& points : sizes.points) points = std::clamp<Index>(points, 1, 4);
  return sizes;
}

/// Mostly anywhere on or near the map, but often on a pixel's centre or edge, where results jump.
double random_coordinate(Random& random, Index side) {
  if (random.chance(0.03)) return random.pick({kNaN, kInf, -kInf, 1e30, -1e30, 3e4, -2.0, 2.0});
  if (side == 0 || random.chance(0.7)) return random.real(-0.2, 1.2);
  return static_cast<double>(random.integer(-3, 2 * side + 3)) / static_cast<double>(2 * side);
}

std::vector<double> random_locations(Random& random, const Sizes& sizes) {
  std::vector<double> locations;
  for (Index row = 0; row < sizes.batch * sizes.queries * sizes.heads; ++row) {
    for (Index level = 0; level < sizes.levels(); ++level) {
      for (Index point = 0; point < sizes.points[level]; ++point) {
        locations.push_back(random_coordinate(random, sizes.sides[2 * level + 1]));
        locations.push_back(random_coordinate(random, sizes.sides[2 * level]));
      }
    }
  }
  return locations;
}

/// In eighths of a pixel, or of a box, so that no rounding decides on which side of a centre a
/// point lies, and many lie exactly on one.
std::vector<double> random_offsets(Random& random, const Dims& shape) {
  std::vector<double> offsets(element_count(shape));
  for (double& offset : offsets) {
    offset = random.chance(0.02) ? random.pick({kNaN, kInf, -1e30, 3e4})
                                 : static_cast<double>(random.integer(-24, 24)) / 8;
  }
  return offsets;
}

std::vector<double> random_references(Random& random, const Dims& shape) {
  std::vector<double> references = random.reals(shape, 0, 1);
  for (Index i = 0; double& reference : references) {
    // A box's size scales gradients, which the harness takes to be of about unit scale.
    const double far = i++ % shape[3] < 2 ? 3e4 : 2;
    if (shape[3] == 2 && random.chance(0.3)) reference = random.pick({0.25, 0.5});
    if (random.chance(0.01)) reference = random.pick({kNaN, -kInf, far});
  }
  return references;
}

enum Slot : std::uint8_t { kValue, kShapes, kLocations, kWeights, kStarts, kReferences };

/// Draws what the forward and backward cases share.
class DeformDraft {
 public:
  /// A dense case has contiguous tensors, and its level table on the host unless it is told not to.
  DeformDraft(int index, bool fused, bool dense = false, bool device_table = false)
      : random_(index), fused_(fused), dense_(dense) {
    // Each chosen size comes twice, in float32 and in a 16-bit dtype.
    const bool chosen = index < (dense ? 12 : 2 * std::ssize(chosen_sizes()));
    const Sizes sizes = dense    ? dense_sizes(index / 2, random_)
                        : chosen ? chosen_sizes()[index / 2]
                                 : random_sizes(random_);
    wants_all_ = sizes.half.has_value();
    if (dense && !device_table) host_sides_ = sizes.sides;
    DType dtype = index % 2 == 0
                      ? DType::kFloat32
                      : sizes.half.value_or(random_.pick({DType::kFloat16, DType::kBFloat16}));
    if (!chosen && !dense && random_.chance(0.05)) dtype = DType::kFloat64;
    if (!chosen && random_.chance(0.3)) poison_ = random_.pick({kNaN, kNaN, kInf});
    if (!chosen && !fused && !dense && random_.chance(0.2)) options_.mode = SamplingMode::kDiscrete;

    const Index total = std::accumulate(sizes.points.begin(), sizes.points.end(), Index{0});
    const Index each = total / std::max<Index>(sizes.levels(), 1);
    Dims weights{sizes.batch, sizes.queries, sizes.heads, sizes.levels(), each};
    Dims locations{sizes.batch, sizes.queries, sizes.heads, sizes.levels(), each, 2};
    if (std::ranges::count(sizes.points, each) != sizes.levels() || random_.chance(0.2)) {
      options_.points_per_level = sizes.points;
      weights = {sizes.batch, sizes.queries, sizes.heads, total};
      locations = {sizes.batch, sizes.queries, sizes.heads, total, 2};
    }

    with_starts_ = host_sides_.empty() && random_.chance(0.3);
    const std::vector<double> starts = place_levels(sizes);
    const auto point_dtype = [&] {
      return is_half(dtype) && random_.chance(0.6) ? DType::kFloat32 : dtype;
    };
    const DType index_dtype = random_.pick({DType::kInt32, DType::kInt64});
    add_random("value", dtype, {sizes.batch, pixels_, sizes.heads, sizes.channels});
    add("spatial_shapes", index_dtype, {sizes.levels(), 2},
        std::vector<double>(sizes.sides.begin(), sizes.sides.end()));
    // Drawn apart, as the order in which arguments are evaluated differs between processors.
    const std::vector<double> places =
        fused ? random_offsets(random_, locations) : random_locations(random_, sizes);
    add(fused ? "offsets" : "sampling_locations", point_dtype(), locations, places);
    add_random(fused ? "logits" : "attention_weights", point_dtype(), weights);
    add("level_start_index", index_dtype, {sizes.levels()}, starts);
    if (fused) {
      const Dims shape{sizes.batch, sizes.queries, random_.pick({Index{1}, sizes.levels()}),
                       random_.pick({2, 4})};
      const std::vector<double> references = random_references(random_, shape);
      add("reference_points", point_dtype(), shape, references);
    }

    output_shape_ = {sizes.batch, sizes.queries, sizes.heads * sizes.channels};
    description_ = concat("case ", index, " (", dtype, " value ", operands_[kValue].shape,
                          ", locations ", locations, ")");
  }

  Case forward() && {
    add("output", operands_[kValue].dtype, output_shape_, std::nullopt);
    return finish(
        [fused = fused_](const Context& context, Views views, const DeformAttnOptions& options) {
          if (fused) {
            return fused_deform_attn(context, views[kValue], views[kShapes], views[kReferences],
                                     views[kLocations], views[kWeights], views.back(),
                                     fused_options(options));
          }
          deform_attn(context, views[kValue], views[kShapes], views[kLocations], views[kWeights],
                      views.back(), options);
        });
  }

  Case backward() && {
    const std::size_t incoming = operands_.size();
    add_random("grad_output", operands_[kValue].dtype, output_shape_);
    const Index all = fused_ ? 15 : 7;
    const Index subset = random_.chance(0.7) || wants_all_ ? all : random_.integer(1, all - 1);
    std::vector<Slot> wanted;
    for (int bit = 0; const Slot slot : {kValue, kLocations, kWeights, kReferences}) {
      if ((subset >> bit++) % 2 == 0) continue;
      wanted.push_back(slot);
      const Operand input = operands_[slot];
      add("the gradient of " + input.name, input.dtype, input.shape, std::nullopt);
    }
    return finish([wanted, incoming, fused = fused_](const Context& context, Views views,
                                                     const DeformAttnOptions& options) {
      const auto gradient = [&](Slot slot) -> std::optional<MutableTensorView> {
        const auto place = std::ranges::find(wanted, slot);
        if (place == wanted.end()) return std::nullopt;
        return views[incoming + 1 + (place - wanted.begin())];
      };
      if (fused) {
        return fused_deform_attn_backward(
            context, views[kValue], views[kShapes], views[kReferences], views[kLocations],
            views[kWeights], views[incoming],
            {gradient(kValue), gradient(kReferences), gradient(kLocations), gradient(kWeights)},
            fused_options(options));
      }
      deform_attn_backward(context, views[kValue], views[kShapes], views[kLocations],
                           views[kWeights], views[incoming],
                           {gradient(kValue), gradient(kLocations), gradient(kWeights)}, options);
    });
  }

 private:
  using Views = std::span<const MutableTensorView>;

  static FusedDeformAttnOptions fused_options(const DeformAttnOptions& options) {
    return {options.level_start_index, options.points_per_level, 0.7};
  }

  /// With a start table the levels lie in reverse order, with gaps or overlaps between them.
  std::vector<double> place_levels(const Sizes& sizes) {
    std::vector<double> starts(sizes.levels());
    for (Index level = sizes.levels() - 1; level >= 0; --level) {
      const Index start = std::max<Index>(pixels_ + (with_starts_ ? random_.integer(-2, 4) : 0), 0);
      starts[level] = static_cast<double>(start);
      pixels_ = std::max(pixels_, start + sizes.sides[2 * level] * sizes.sides[2 * level + 1]);
    }
    return starts;
  }

  void add(std::string name, DType dtype, const Dims& shape,
           std::optional<std::vector<double>> values) {
    operands_.push_back({std::move(name), dtype, shape,
                         dense_ ? Layout::kContiguous : random_.layout(), std::move(values)});
  }

  void add_random(std::string name, DType dtype, const Dims& shape) {
    std::vector<double> values = random_.reals(shape, -1, 1);
    if (poison_ && !values.empty()) {
      // The first element is where a careless kernel sends the corners that are outside.
      values[random_.chance(0.5) ? 0 : random_.integer(0, std::ssize(values) - 1)] = *poison_;
      values[random_.integer(0, std::ssize(values) - 1)] = -*poison_;
    }
    add(std::move(name), dtype, shape, std::move(values));
  }

  template <class Call>
  Case finish(const Call& call) {
    return {.description = std::move(description_),
            .operands = std::move(operands_),
            .call =
                [call, options = options_, with_starts = with_starts_, sides = host_sides_](
                    const Context& context, Views views) {
                  DeformAttnOptions all = options;
                  if (with_starts) all.level_start_index = views[kStarts];
                  std::vector<MutableTensorView> given(views.begin(), views.end());
                  std::vector<Index> table = sides;
                  if (!table.empty()) given[kShapes] = {table.data(), views[kShapes].shape()};
                  call(context, given, all);
                },
            .sums_infinities = poison_ == kInf};
  }

  Random random_;
  bool fused_;
  bool dense_;
  std::vector<Index> host_sides_;
  std::optional<double> poison_;  // Planted in the values, weights and incoming gradient.
  bool with_starts_ = false;
  bool wants_all_ = false;
  Index pixels_ = 0;
  Dims output_shape_;
  DeformAttnOptions options_;
  std::vector<Operand> operands_;
  std::string description_;
};

constexpr int kCases = 200;

}  // namespace

Suite deform_attn_suite() {
  return {.name = "deform_attn", .cases = kCases, .make_case = [](int index) {
            return DeformDraft(index, false).forward();
          }};
}

Suite deform_attn_backward_suite() {
  return {.name = "deform_attn_backward", .cases = kCases, .make_case = [](int index) {
            return DeformDraft(index, false).backward();
          }};
}

Suite dense_deform_attn_suite() {
  return {.name = "dense_deform_attn", .cases = 4 * 34, .make_case = [](int index) {
            DeformDraft draft(index / 4, index % 4 >= 2, true);
            return index % 2 == 0 ? std::move(draft).forward() : std::move(draft).backward();
          }};
}

Suite device_table_suite() {
  return {.name = "dense_device_table",
          .cases = 4 * 18,
          .make_case =
              [](int index) {
                DeformDraft draft(index / 4, index % 4 >= 2, true, true);
                return index % 2 == 0 ? std::move(draft).forward() : std::move(draft).backward();
              },
          .only_for_gpus = true};
}

Suite fused_deform_attn_suite() {
  return {.name = "fused_deform_attn", .cases = kCases / 2, .make_case = [](int index) {
            // Each chosen size gets both passes, as index / 2 picks it.
            DeformDraft draft(index, true);
            return (index + index / 2) % 2 == 0 ? std::move(draft).forward()
                                                : std::move(draft).backward();
          }};
}

std::vector<Suite> deform_attn_suites() {
  return {deform_attn_suite(), deform_attn_backward_suite(), fused_deform_attn_suite(),
          dense_deform_attn_suite(), device_table_suite()};
}

}  // namespace gatherops::conformance
