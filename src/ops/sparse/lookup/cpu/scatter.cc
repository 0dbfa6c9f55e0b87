// The entries are sorted by target, so each output row is written once, by one thread.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sparse/lookup/cpu/scatter.cc"
#include <hwy/foreach_target.h>

#include "core/config.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "ops/sparse/lookup/cpu/float_rows-inl.h"
#include "ops/sparse/lookup/cpu/terms.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {
namespace {

class Scatter {
 public:
  Scatter(const Context& context, const ScatterCall& call)
      : context_(context),
        call_(call),
        terms_(context, call),
        upper_(call.values.upper),
        lower_(call.values.lower.value_or(call.values.upper)),
        weights_(call.links.weights),
        tallies_(call.output),
        split_(call.values.upper.shape()[0]),
        width_(static_cast<std::uint32_t>(call.width())),
        channels_(call.output.shape()[1]),
        floats_(round_up(channels_, kLanes)),
        stride_(round_up(channels_, 16)),
        is_sum_(call.reduce == Reduction::kSum || call.reduce == Reduction::kMean),
        only_counts_(is_sum_ && call.wants_tallies()),
        threads_(useful_threads(context, 2.0 * static_cast<double>(stride_) *
                                             static_cast<double>(terms_.size() + rows()))),
        pieces_(only_counts_ ? std::vector<Range>() : terms_.pieces()),
        piece_values_(context, std::ssize(pieces_) * stride_),
        piece_winners_(context, call.wants_tallies() ? std::ssize(pieces_) * stride_ : 0),
        stages_(context, 2 * stride_ * threads_),
        winners_(context, stride_ * threads_) {
    if (!call.wants_tallies()) output_.emplace(call.output);
  }

  void run() const {
    parallel_for(context_, threads_, std::ssize(pieces_), [&](int worker, Index piece) HWY_ATTR {
      reduce(pieces_[piece], &piece_values_[piece * stride_],
             output_ ? nullptr : &piece_winners_[piece * stride_], stage(worker, 0));
    });
    const Index work = stride_ * (1 + std::min(terms_.size() / rows(), kPieceTerms));
    parallel_ranges(context_, threads_, rows(), task_size(ceil_div(1 << 16, work)),
                    [&](int worker, Range targets) HWY_ATTR { write_rows(worker, targets); });
  }

 private:
  [[nodiscard]] Index rows() const { return call_.output.shape()[0]; }
  [[nodiscard]] float* stage(int worker, Index which) const {
    return &stages_[(2 * Index{worker} + which) * stride_];
  }
  [[nodiscard]] HWY_INLINE Index value_row(Index position) const {
    const auto entry = static_cast<std::uint32_t>(terms_[position].entry);
    return width_ == 1 ? entry : entry / width_;
  }

  void write_rows(int worker, Range targets) const {
    Row* const winners = output_ ? nullptr : &winners_[worker * stride_];
    Index end = terms_.first_for(targets.begin, {0, terms_.size()});
    for (Index row = targets.begin; row < targets.end; ++row) {
      const Index begin = end;
      if (end + kPieceTerms < terms_.size() && terms_[end + kPieceTerms].target == row)
        end = terms_.first_for(row + 1, {end, terms_.size()});
      while (end < terms_.size() && terms_[end].target == row) ++end;
      if (only_counts_) {
        *tallies_.at<Row>(row) = static_cast<Row>(end - begin);
        continue;
      }
      if (output_ && row + kTermsAhead < targets.end) output_->prefetch(row + kTermsAhead);
      float* const values = output_ ? output_->start(row, stage(worker, 1)) : stage(worker, 1);
      if (begin == end) {
        for (Index c = 0; c < floats_; c += kLanes) store(hn::Zero(kFloats), values + c);
      } else if (end - begin <= kPieceTerms) {
        reduce({begin, end}, values, winners, stage(worker, 0));
      } else {
        join_pieces({begin, end}, values, winners);
      }
      if (!output_) {
        if (begin < end) std::copy_n(winners, channels_, tallies_.at<Row>(row));
        continue;
      }
      if (call_.reduce == Reduction::kMean && end - begin > 1) {
        const Floats count = hn::Set(kFloats, static_cast<float>(end - begin));
        for (Index c = 0; c < floats_; c += kLanes)
          store(hn::Div(load(values + c), count), values + c);
      }
      output_->finish(row, values);
    }
  }

  /// As Reduced::include does. `winners` is null unless they are wanted.
  HWY_INLINE void reduce(Range positions, float* values, Row* winners, float* stage) const {
    const Index floats = floats_;
    for (Index position = positions.begin; position < positions.end; ++position) {
      if (position + kTermsAhead < terms_.size()) {
        const Index ahead = value_row(position + kTermsAhead);
        ahead < split_ ? upper_.prefetch(ahead) : lower_.prefetch(ahead - split_);
      }
      const Row entry = terms_[position].entry;
      const Index m = value_row(position);
      const float* const from = m < split_ ? upper_.read(m, stage) : lower_.read(m - split_, stage);
      const Floats weight =
          hn::Set(kFloats, weights_ ? weights_->get<float>(m, entry - m * width_) : 1);
      if (position == positions.begin) {
        for (Index c = 0; c < floats; c += kLanes)
          store(hn::Mul(load(from + c), weight), values + c);
        if (winners != nullptr) std::fill_n(winners, floats, entry);
      } else if (is_sum_) {
        for (Index c = 0; c < floats; c += kLanes)
          store(hn::MulAdd(load(from + c), weight, load(values + c)), values + c);
      } else {
        const bool is_max = call_.reduce == Reduction::kMax;
        for (Index c = 0; c < floats; c += kLanes) {
          const Floats term = hn::Mul(load(from + c), weight);
          const Floats held = load(values + c);
          const auto stays =
              hn::Or(hn::IsNaN(held), is_max ? hn::Le(term, held) : hn::Ge(term, held));
          store(hn::IfThenElse(stays, held, term), values + c);
          if (winners == nullptr) continue;
          hn::StoreU(hn::IfThenElse(hn::RebindMask(kInts, stays), hn::LoadU(kInts, winners + c),
                                    hn::Set(kInts, entry)),
                     kInts, winners + c);
        }
      }
    }
  }

  HWY_NOINLINE void join_pieces(Range positions, float* values, Row* winners) const {
    const Index first =
        std::ranges::lower_bound(pieces_, positions.begin, {}, &Range::begin) - pieces_.begin();
    const Index end = first + ceil_div(positions.size(), kPieceTerms);
    for (const Range some : Parts({0, floats_}, 16)) {
      std::array<Reduced, 16> reduced{};
      reduced.fill({0, -1});
      for (Index piece = first; piece < end; ++piece) {
        for (Index i = 0, at = piece * stride_ + some.begin; i < some.size(); ++i, ++at) {
          reduced[i].include(piece_values_[at], winners != nullptr ? piece_winners_[at] : 0,
                             call_.reduce);
        }
      }
      for (Index i = 0; i < some.size(); ++i) {
        values[some.begin + i] = static_cast<float>(reduced[i].value);
        if (winners != nullptr) winners[some.begin + i] = reduced[i].winner;
      }
    }
  }

  const Context& context_;
  const ScatterCall& call_;
  GroupedTerms terms_;
  FloatRows upper_;
  FloatRows lower_;
  std::optional<MutableFloatRows> output_;
  std::optional<Matrix> weights_;
  Matrix tallies_;
  Index split_;
  std::uint32_t width_;
  Index channels_;
  Index floats_;
  Index stride_;
  bool is_sum_;
  bool only_counts_;
  int threads_;
  std::vector<Range> pieces_;
  Scratch<float> piece_values_;
  Scratch<Row> piece_winners_;
  Scratch<float> stages_;
  Scratch<Row> winners_;
};

void scatter_rows(const Context& context, const ScatterCall& call) { Scatter(context, call).run(); }

}  // namespace
}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::sparse {

void scatter_simd(const Context& context, const ScatterCall& call, const Config& /*config*/) {
  GATHEROPS_DISPATCH(context.cpu_backend, scatter_rows)(context, call);
}

}  // namespace gatherops::sparse
#endif
