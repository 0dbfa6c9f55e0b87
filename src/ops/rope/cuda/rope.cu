// A thread turns two packs of channels, which hold a pack's worth of pairs, in a few heads of one
// token. It reads the angles once for all of them.

#include "core/views.h"
#include "cuda/for_each.h"
#include "cuda/views.h"
#include "ops/rope/cuda/choose.h"

namespace gatherops::rotary {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr int kHeadsPerThread = 4;

struct HeadTensors {
  View<2> input;
  View<2> output;
  Index count = 0;
};

enum Operand : std::uint8_t { kQ, kQOut, kK, kKOut, kCos, kSin, kPositions, kOperands };

struct Arguments {
  LeadingAxes<kOperands> tokens;
  HeadTensors q;
  HeadTensors k;
  View<2> cos;
  View<2> sin;
  View<1> positions;
  Index table_rows;  ///< Negative if the angles are already gathered.
  Index threads;
  Index packs;         ///< Threads for one group of heads.
  Index q_groups;      ///< Groups of kHeadsPerThread heads.
  Index token_groups;  ///< Those of q, then those of k.
  Index pairs;
  Index channels;
  RopeOptions options;
  Alarm alarm;
};

/// Where a thread's two packs lie in a row, and how many of their elements exist.
struct Span {
  std::array<Index, 2> first;
  std::array<Index, 2> count;
};

/// The first and second members of each pair.
template <class T>
struct Pairs {
  Values<T> x;
  Values<T> y;
};

template <class T>
GATHEROPS_DEVICE Pairs<T> split(const Values<T>& a, const Values<T>& b, bool interleaved) {
  Pairs<T> pairs;
  GATHEROPS_UNROLL
  for (int i = 0; i < kPack<T>; ++i) {
    const Values<T>& from = 2 * i < kPack<T> ? a : b;
    pairs.x[i] = interleaved ? from[2 * i % kPack<T>] : a[i];
    pairs.y[i] = interleaved ? from[2 * i % kPack<T> + 1] : b[i];
  }
  return pairs;
}

/// The inverse of split, for one of its two arguments.
template <class T>
GATHEROPS_DEVICE Values<T> join(const Pairs<T>& pairs, int part, bool interleaved) {
  Values<T> values;
  GATHEROPS_UNROLL
  for (int i = 0; i < kPack<T>; ++i) {
    const int pair = (part * kPack<T> + i) / 2;
    values[i] =
        interleaved ? (i % 2 == 0 ? pairs.x : pairs.y)[pair] : (part == 0 ? pairs.x : pairs.y)[i];
  }
  return values;
}

/// Angles are of type T or float.
template <class T, bool kAligned>
GATHEROPS_DEVICE Values<T> load_angles(const View<2>& angles, Index offset, Index count) {
  if constexpr (!kAligned) {
    Values<T> values;
    GATHEROPS_UNROLL
    for (int i = 0; i < kPack<T>; ++i) {
      values[i] = i < count
                      ? load_number<Sum<T>>(angles.data, angles.dtype, offset + i * angles.step())
                      : 0;
    }
    return values;
  } else {
    if constexpr (sizeof(T) == 2) {
      const float* const from = static_cast<const float*>(angles.data) + offset;
      if (angles.dtype == DType::kFloat32) {
        return bits_as<Values<T>>(std::array<Words, 2>{load16(from), load16(from + 4)});
      }
    }
    return unpack<T>(load16(static_cast<const T*>(angles.data) + offset));
  }
}

/// The cosines or the sines that go with the two members of each pair.
template <class T, bool kAligned>
GATHEROPS_DEVICE Pairs<T> angle_pairs(const Arguments& args, const View<2>& angles, Index row,
                                      Index first_pair, const Span& span) {
  const auto load = [&](Index first, Index count) {
    return load_angles<T, kAligned>(angles, row + first * angles.step(), count);
  };
  if (args.options.per_channel) {
    return split<T>(load(span.first[0], span.count[0]), load(span.first[1], span.count[1]),
                    args.options.interleaved);
  }
  const Values<T> values = load(first_pair, args.pairs - first_pair);
  return {values, values};
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kPlainThreads, 1)
    rotate_kernel(const __grid_constant__ Arguments args) {
  if (global_thread() >= args.threads) return;
  const Index slot = global_thread() / args.packs;
  const Index first_pair = (global_thread() - slot * args.packs) * kPack<T>;
  const Index token = slot / args.token_groups;
  const Index group = slot - token * args.token_groups;
  const std::array<Index, kOperands> offsets = args.tokens.offsets(token);

  const bool is_q = group < args.q_groups;
  const HeadTensors& tensors = is_q ? args.q : args.k;
  const Index first_head = (is_q ? group : group - args.q_groups) * kHeadsPerThread;
  const Index heads = tensors.count - first_head;
  const T* const input = tensors.input.at<T>(first_head) + (is_q ? offsets[kQ] : offsets[kK]);
  T* const output = tensors.output.at<T>(first_head) + (is_q ? offsets[kQOut] : offsets[kKOut]);
  const auto load = [&](int head, Index channel, Index count) {
    return load_pack<kAligned>(input + tensors.input.offset(head, channel), tensors.input.step(),
                               count);
  };
  const auto store = [&](int head, Index channel, Index count, const Words& words) {
    store_pack<kAligned>(output + tensors.output.offset(head, channel), tensors.output.step(),
                         count, words);
  };

  for (Index c = 2 * args.pairs + first_pair; c < args.channels && input != output;
       c += args.packs * kPack<T>) {
    for (int head = 0; head < kHeadsPerThread && head < heads; ++head) {
      store(head, c, args.channels - c, load(head, c, args.channels - c));
    }
  }
  const Index left = args.pairs - first_pair;
  if (left <= 0) return;
  const auto [interleaved, backward, per_channel] = args.options;
  const Span span = interleaved ? Span{{2 * first_pair, 2 * first_pair + kPack<T>},
                                       {2 * left, 2 * left - kPack<T>}}
                                : Span{{first_pair, first_pair + args.pairs}, {left, left}};
  std::array<std::array<Words, 2>, kHeadsPerThread> packs{};
  GATHEROPS_UNROLL
  for (int head = 0; head < kHeadsPerThread; ++head) {
    if (head >= heads) continue;
    packs[head] = {load(head, span.first[0], span.count[0]),
                   load(head, span.first[1], span.count[1])};
  }

  const Index position = args.table_rows >= 0 ? args.positions.index_at(offsets[kPositions]) : 0;
  Pairs<T> cos;
  Pairs<T> sin{};
  if (args.table_rows < 0 || (position >= 0 && position < args.table_rows)) {
    cos = angle_pairs<T, kAligned>(args, args.cos, offsets[kCos] + args.cos.offset(position),
                                   first_pair, span);
    sin = angle_pairs<T, kAligned>(args, args.sin, offsets[kSin] + args.sin.offset(position),
                                   first_pair, span);
  } else {
    args.alarm.raise(Rule::kPosition);
    GATHEROPS_UNROLL
    for (int i = 0; i < kPack<T>; ++i) cos.x[i] = cos.y[i] = kNaN<Sum<T>>;
  }

  GATHEROPS_UNROLL
  for (int head = 0; head < kHeadsPerThread; ++head) {
    if (head >= heads) continue;
    const Pairs<T> old =
        split<T>(unpack<T>(packs[head][0]), unpack<T>(packs[head][1]), interleaved);
    Pairs<T> turned;
    GATHEROPS_UNROLL
    for (int i = 0; i < kPack<T>; ++i) {
      turned.x[i] = std::fma(backward ? sin.y[i] : -sin.x[i], old.y[i], cos.x[i] * old.x[i]);
      turned.y[i] = std::fma(backward ? -sin.x[i] : sin.y[i], old.x[i], cos.y[i] * old.y[i]);
    }
    store(head, span.first[0], span.count[0], pack<T>(join<T>(turned, 0, interleaved)));
    store(head, span.first[1], span.count[1], pack<T>(join<T>(turned, 1, interleaved)));
  }
}

HeadTensors heads_of(const std::optional<Rotation>& rotation) {
  if (!rotation) return {};
  return {rotation->input, rotation->output, rotation->input.shape()[rotation->input.rank() - 2]};
}

}  // namespace

void rope_cuda(Queue& queue, const Call& call, const Config& config) {
  const auto& [q, k, cos, sin, positions, pairs, options] = call;
  const Dims leading = without_last(q.input.shape(), 2);
  const TensorView q_output = q.output;
  const TensorView k_input = k ? k->input : q.input;
  const TensorView k_output = k ? k->output : q.output;
  const Index pack = 16 / size_of(q.input.dtype());
  const Index packs = std::max<Index>(ceil_div(pairs, pack), 1);
  const Index q_groups = ceil_div(heads_of(q).count, kHeadsPerThread);
  const Index token_groups = q_groups + ceil_div(heads_of(k).count, kHeadsPerThread);
  const Arguments args{
      .tokens = {leading,
                 {&q.input, &q_output, &k_input, &k_output, positions ? nullptr : &cos,
                  positions ? nullptr : &sin, positions ? &*positions : nullptr}},
      .q = heads_of(q),
      .k = heads_of(k),
      .cos = cos,
      .sin = sin,
      .positions = positions,
      .table_rows = positions ? cos.shape()[0] : -1,
      .threads = element_count(leading) * token_groups * packs,
      .packs = packs,
      .q_groups = q_groups,
      .token_groups = token_groups,
      .pairs = pairs,
      .channels = q.input.shape()[q.input.rank() - 1],
      .options = options,
      .alarm = queue.alarm()};
  const bool aligned = config["aligned"] != 0;
  with_element_type(q.input.dtype(), [&]<class T>(T) {
    queue.launch(aligned ? rotate_kernel<T, sizeof(T) != 8> : rotate_kernel<T, false>,
                 threads_for(args.threads), args);
  });
}

void rope_table_cuda(Queue& queue, const TableCall& call, const Config& /*config*/) {
  const auto& [table, options] = call;
  const View<2> to = table;
  const View<1> given = options.inv_freq;
  const Index pairs = table.shape()[1] / 2;
  const double base = options.base;
  const double scale = options.scale;
  for_each(queue, table.shape()[0] * pairs, [=] __device__(Index i) {
    const Index position = i / pairs;
    const Index pair = i % pairs;
    const double frequency =
        given.present() ? given.get<double>(pair)
                        : std::pow(base, -static_cast<double>(pair) / static_cast<double>(pairs));
    const double angle = static_cast<double>(position) * frequency;
    to.set(scale * std::cos(angle), position, pair);
    to.set(scale * std::sin(angle), position, pairs + pair);
  });
}

}  // namespace gatherops::rotary
