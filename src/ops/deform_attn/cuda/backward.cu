// One kernel gathers for the location and weight gradients, and scatters for the value's. Scattered
// sums are float atomics; or for repeatable bits, 64-bit integers, whose sum has no order.

#include "ops/deform_attn/cuda/fused_gradients.h"

namespace gatherops::deform {
namespace {

using Fixed = unsigned long long;  // Two's complement. It is the type that atomics take.

/// Sums in fixed point, with a unit for each head of each sample that no sum can overflow. Terms
/// are even, which leaves the lowest bit to mark a sum that is not finite.
struct FixedSums {
  static constexpr int kExponentBias = 4096;

  Fixed* sums = nullptr;
  Fixed* remainders = nullptr;  ///< For float64, which has more digits than one sum keeps.
  int* exponents = nullptr;     ///< [B * M], biased: every term is below two to this power.
  int term_bits = 0;            ///< What the number of terms leaves of a sum's bits.

  [[nodiscard]] GATHEROPS_DEVICE int shift(Index head) const {
    return term_bits + kExponentBias - exponents[head];
  }

  GATHEROPS_DEVICE void add(Index at, double term, int by) const {
    if (!std::isfinite(term)) return atomic_or(sums + at, Fixed{1});
    const double scaled = std::ldexp(term, by);
    const double whole = std::rint(scaled);
    atomic_add(sums + at, static_cast<Fixed>(static_cast<Index>(whole)) << 1);
    if (remainders == nullptr) return;
    const double rest = std::rint(std::ldexp(scaled - whole, term_bits));
    atomic_add(remainders + at, static_cast<Fixed>(static_cast<Index>(rest)));
  }

  [[nodiscard]] GATHEROPS_DEVICE double total(Index at, int by) const {
    if (sums[at] % 2 != 0) return kNaN<double>;
    const auto rest =
        static_cast<double>(remainders != nullptr ? static_cast<Index>(remainders[at]) : 0);
    const auto whole = static_cast<double>(static_cast<Index>(sums[at]) >> 1);
    return std::ldexp(whole + std::ldexp(rest, -term_bits), -by);
  }
};

struct Backward {
  Sampling sampling;
  View<4> grad_output;
  PointView grad_locations;
  PointView grad_weights;
  FusedParts fused{};
  /// The value's gradient as [B, S, M, padded] sums, in one of two forms or neither.
  void* float_sums = nullptr;
  FixedSums fixed{};
  Index padded = 0;
};

template <class Real>
struct SharedBackward {
  /// Each point's bilinear coefficients times the incoming gradient, summed over the channels.
  std::array<Corners<Real>, SharedSamples<Real>::kSlots> dots;
  SharedSamples<Real> samples;
};

template <class T, bool kAligned>
GATHEROPS_DEVICE void gather_dots(const Backward& args, const Place& place, int points,
                                  SharedBackward<Sum<T>>& shared) {
  constexpr int kAtOnce = kAligned ? 2 : 1;
  const Sampling& s = args.sampling;
  for (Index start = 0; start < s.channels; start += Index{kWarp} * kPack<T>) {
    const Index count = s.channels - start - Index{place.lane} * kPack<T>;
    const Index channel = count > 0 ? s.channels - count : 0;
    const T* const value = s.value.at<T>(place.sample, 0, place.head, channel);
    const T* const from = args.grad_output.at<T>(place.sample, place.query, place.head, channel);
    const Values<T> incoming =
        unpack<T>(count > 0 ? load_pack<kAligned>(from, args.grad_output.step(), count) : Words{});
    GATHEROPS_NO_UNROLL
    for (int i = 0; i < points; i += kAtOnce) {
      std::array<std::array<Words, kCorners>, kAtOnce> packs;
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const Corners<int> pixels = shared.samples.pixels[shared.samples.slot(s, i + j)];
        packs[j] = load_corners<kAligned>(s, value, count, pixels);
      }
      std::array<Corners<Sum<T>>, kAtOnce> dots{};
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) add_coefficient_dots<T>(packs[j], incoming, dots[j].at);
      for (int step = 1; step < s.lanes(); step *= 2) {
        GATHEROPS_UNROLL
        for (int k = 0; k < kAtOnce * kCorners; ++k) {
          Sum<T>& dot = dots[k / kCorners].at[k % kCorners];
          dot += shuffle_xor(dot, step);
        }
      }
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const int slot = shared.samples.slot(s, i + j);
        if (slot % kThreads != thread_index()) continue;  // The lane that located it keeps it.
        GATHEROPS_UNROLL
        for (int corner = 0; corner < kCorners && start > 0; ++corner) {
          dots[j].at[corner] += shared.dots[slot].at[corner];
        }
        shared.dots[slot] = dots[j];
      }
    }
  }
}

template <class Real>
GATHEROPS_DEVICE void write_point(const Backward& args, const Place& place, int point,
                                  const Sample<Real>& sample, const LevelEntry* levels,
                                  const Corners<Real>& dots) {
  Real by_weight = sample.broken ? kNaN<Real> : 0;
  Real by_x = by_weight;
  Real by_y = by_weight;
  const bool touches_map =
      (sample.pixels[0] & sample.pixels[1] & sample.pixels[2] & sample.pixels[3]) >= 0;
  const bool reads = touches_map || sample.broken;
  if (touches_map && args.sampling.channels > 0) {
    const Surface<Real> surface = surface_at(dots.at, sample.x, sample.y);
    by_weight = args.sampling.discrete ? dots.at[0] : surface.value;
    by_x = args.sampling.discrete ? 0 : sample.weight * surface.x_slope;
    by_y = args.sampling.discrete ? 0 : sample.weight * surface.y_slope;
  }
  const LevelEntry& level = levels[sample.level];
  if (args.sampling.fused()) {
    const std::array<Real, 2> by_offset = note_fused_point(
        args.sampling, args.fused, place, point, sample, levels, reads, by_weight, {by_x, by_y});
    by_x = by_offset[0];
    by_y = by_offset[1];
  } else {
    by_x *= static_cast<Real>(level.width);
    by_y *= static_cast<Real>(level.height);
  }
  if (const View<6>& to = args.grad_weights.view; to.present() && !args.sampling.fused()) {
    store_number(to.data, to.dtype, place.offset(args.grad_weights, sample.level, point),
                 by_weight);
  }
  if (const View<6>& to = args.grad_locations.view; to.present()) {
    const Index at = place.offset(args.grad_locations, sample.level, point);
    store_number(to.data, to.dtype, at, by_x);
    store_number(to.data, to.dtype, at + to.step(), by_y);
  }
}

/// Calls `add(offset, factor)` for each corner of a pass that is inside its map.
template <class Real, class Add>
GATHEROPS_DEVICE void for_each_corner(const Backward& args, const Place& place, int points,
                                      const SharedSamples<Real>& shared, const Add& add) {
  const Sampling& s = args.sampling;
  const Index first = (place.sample * s.pixels * s.heads + place.head) * args.padded;
  GATHEROPS_NO_UNROLL
  for (int i = 0; i < points; ++i) {
    const Corners<int> pixels = shared.pixels[shared.slot(s, i)];
    const Corners<Real> factors = shared.factors[shared.slot(s, i)];
    GATHEROPS_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      if (pixels.at[corner] >= 0)
        add(first + pixels.at[corner] * s.heads * args.padded, factors.at[corner]);
    }
  }
}

/// Lanes take channels in the units of their atomics, so that a group writes whole sectors.
template <class T>
GATHEROPS_DEVICE void scatter(const Backward& args, const Place& place, int points,
                              const SharedSamples<Sum<T>>& shared) {
  const Sampling& s = args.sampling;
  const auto incoming = [&](Index channel) -> Sum<T> {
    if (channel >= s.channels) return 0;
    return widen(*args.grad_output.at<T>(place.sample, place.query, place.head, channel));
  };
  if (args.fixed.sums != nullptr) {
    const int shift = args.fixed.shift(place.sample * s.heads + place.head);
    for (Index c = place.lane; c < s.channels; c += s.lanes()) {
      const Sum<T> gradient = incoming(c);
      for_each_corner(args, place, points, shared, [&](Index at, Sum<T> factor) {
        args.fixed.add(at + c, static_cast<double>(factor) * gradient, shift);
      });
    }
  } else if constexpr (std::is_same_v<T, double>) {
    for (Index c = place.lane; c < s.channels; c += s.lanes()) {
      const double gradient = incoming(c);
      for_each_corner(args, place, points, shared, [&](Index at, double factor) {
        atomic_add(static_cast<double*>(args.float_sums) + at + c, factor * gradient);
      });
    }
  } else {
    for (Index c = Index{4} * place.lane; c < s.channels; c += Index{4} * s.lanes()) {
      const std::array<float, 4> g{incoming(c), incoming(c + 1), incoming(c + 2), incoming(c + 3)};
      for_each_corner(args, place, points, shared, [&](Index at, float factor) {
        atomic_add4(static_cast<float*>(args.float_sums) + at + c,
                    {factor * g[0], factor * g[1], factor * g[2], factor * g[3]});
      });
    }
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ Backward args) {
  const Sampling& s = args.sampling;
  auto& shared = *reinterpret_cast<SharedBackward<Sum<T>>*>(shared_memory());
  read_levels(s, shared.samples.levels());
  const Place place(s);
  const auto softmax = s.fused() ? Softmax<Sum<T>>(s, place) : Softmax<Sum<T>>();
  const int pass = kPointsPerLane * s.lanes();
  for (int first = 0; first < s.points; first += pass) {
    const int points = std::min(pass, s.points - first);
    const auto samples = share_pass(s, place, softmax, first, shared.samples);
    if (args.grad_locations.view.present() || args.grad_weights.view.present() ||
        args.fused.by_reference != nullptr) {
      gather_dots<T, kAligned>(args, place, points, shared);
      GATHEROPS_UNROLL
      for (int i = 0; i < kPointsPerLane; ++i) {
        const int point = first + i * s.lanes() + place.lane;
        if (!place.active || point >= s.points) continue;
        write_point(args, place, point, samples[i], shared.samples.levels(),
                    shared.dots[i * kThreads + thread_index()]);
      }
    }
    if (args.padded > 0) scatter<T>(args, place, points, shared.samples);
  }
}

/// Bounds each head's terms by the largest finite weight times incoming gradient of any row.
__global__ void __launch_bounds__(kThreads, 1) bound_kernel(const __grid_constant__ Backward args) {
  const Sampling& s = args.sampling;
  const Place place(s);
  const auto larger = [](double most, double x) {
    return std::isfinite(x) ? std::fmax(most, std::fabs(x)) : most;
  };
  double gradient = 0;
  double weight = s.fused() ? 1 : 0;
  for (Index c = place.lane; c < s.channels; c += s.lanes()) {
    gradient =
        larger(gradient, args.grad_output.get<double>(place.sample, place.query, place.head, c));
  }
  for (int point = place.lane; point < s.points && !s.fused(); point += s.lanes()) {
    const Index at = s.weights.offset(place.sample, place.query, place.head, point);
    weight = larger(weight, load_number<double>(s.weights.view.data, s.weights.view.dtype, at));
  }
  gradient = max_of_lanes(gradient, s.lanes());
  weight = max_of_lanes(weight, s.lanes());
  if (!place.active || place.lane != 0 || gradient == 0 || weight == 0) return;
  int* const exponent = args.fixed.exponents + place.sample * s.heads + place.head;
  atomic_max(exponent, std::ilogb(gradient) + std::ilogb(weight) + 2 + FixedSums::kExponentBias);
}

struct Finish {
  const void* float_sums;
  FixedSums fixed;
  View<4> gradient;
  Index rows;  ///< B * S * M
  Index pixels;
  Index heads;
  Index channels;
  Index padded;
};

template <class T, bool kAligned>
__global__ void finish_kernel(const __grid_constant__ Finish args) {
  const Index at = global_thread() * kPack<T>;
  const Index row = at / args.padded;
  if (row >= args.rows) return;
  const Index channel = at - row * args.padded;
  const Index token = row / args.heads;
  const Index head = row - token * args.heads;
  const Index sample = token / args.pixels;
  Values<T> sums;
  if (args.fixed.sums != nullptr) {
    const int shift = args.fixed.shift(sample * args.heads + head);
    GATHEROPS_UNROLL
    for (int i = 0; i < kPack<T>; ++i)
      sums[i] = static_cast<Sum<T>>(args.fixed.total(at + i, shift));
  } else {
    std::array<Words, sizeof(sums) / sizeof(Words)> words;
    GATHEROPS_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i) {
      words[i] = load16(static_cast<const Sum<T>*>(args.float_sums) + at + i * kPack<Sum<T>>);
    }
    sums = bits_as<Values<T>>(words);
  }
  store_pack<kAligned>(args.gradient.at<T>(sample, token - sample * args.pixels, head, channel),
                       args.gradient.step(), args.channels - channel, pack<T>(sums));
}

FixedSums new_fixed_sums(Queue& queue, const Sampling& s, Index samples, Index count) {
  const auto terms = static_cast<std::uint64_t>(s.queries * s.points);
  return {.sums = queue.zeros<Fixed>(count),
          .remainders = s.value.dtype == DType::kFloat64 ? queue.zeros<Fixed>(count) : nullptr,
          .exponents = queue.zeros<int>(samples * s.heads),
          .term_bits = 61 - static_cast<int>(std::bit_width(terms))};
}

template <class T>
void run(Queue& queue, const BackwardCall& call, const Config& config, bool fixed_point) {
  const DeformAttnGradients& gradients = call.gradients;
  Backward args{.sampling = Sampling(queue, call, config),
                .grad_output = call.grad_output,
                .grad_locations = PointView(gradients.sampling_locations, true),
                .grad_weights = PointView(gradients.attention_weights, false)};
  const Sampling& s = args.sampling;
  args.fused = new_fused_parts<Sum<T>>(queue, s, call);
  const Index samples = call.value.shape()[0];
  const Index value_rows = samples * s.pixels * s.heads;
  bool sums_in_place = false;
  if (gradients.value) {
    const MutableTensorView& to = *gradients.value;
    args.padded = round_up(s.channels, kPack<T>);
    if (fixed_point) {
      args.fixed = new_fixed_sums(queue, s, samples, value_rows * args.padded);
      queue.launch(bound_kernel, {s.blocks(), kThreads}, args);
    } else {
      sums_in_place =
          sizeof(T) > 2 && has_aligned_packs(to) && to.strides() == contiguous_strides(to.shape());
      args.float_sums = sums_in_place ? to.data() : queue.scratch<Sum<T>>(value_rows * args.padded);
      fill(args.float_sums, 0, value_rows * args.padded * sizeof(Sum<T>), queue.context().stream);
    }
  }

  constexpr bool kWorthAligning = sizeof(T) != 8;
  const bool aligned = config["aligned"] != 0;
  const Index shared = SharedSamples<Sum<T>>::bytes(s) + sizeof(SharedBackward<Sum<T>>::dots);
  queue.launch(aligned ? backward_kernel<T, kWorthAligning> : backward_kernel<T, false>,
               {s.blocks(), kThreads, shared}, args);
  finish_fused_gradients<Sum<T>>(queue, s, args.fused, call);

  if (!gradients.value || sums_in_place) return;
  queue.launch(has_aligned_packs(*gradients.value) ? finish_kernel<T, kWorthAligning>
                                                   : finish_kernel<T, false>,
               threads_for(value_rows * args.padded / kPack<T>),
               Finish{args.float_sums, args.fixed, *gradients.value, value_rows, s.pixels, s.heads,
                      s.channels, args.padded});
}

}  // namespace

void sum_reference_gradients(Queue& queue, const BackwardCall& call, float* shares) {
  finish_fused_gradients<float>(queue, Sampling(queue, call, general_backward_config(call)),
                                {.by_reference = shares}, call);
}

void deform_backward_atomic(Queue& queue, const BackwardCall& call, const Config& config) {
  with_element_type(call.value.dtype(), [&]<class T>(T) { run<T>(queue, call, config, false); });
}

void deform_backward_fixed_point(Queue& queue, const BackwardCall& call, const Config& config) {
  with_element_type(call.value.dtype(), [&]<class T>(T) { run<T>(queue, call, config, true); });
}

}  // namespace gatherops::deform
