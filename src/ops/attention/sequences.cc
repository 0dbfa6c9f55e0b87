#include "ops/attention/sequences.h"

#include <optional>
#include <vector>

#include "core/element.h"
#include "cuda/queue.h"

namespace gatherops::attend {
namespace {

/// Offsets that start at 0 or later, never decrease and end within `tokens`.
std::vector<Index> read_offsets(const Checker& check, const Argument& table, Index tokens) {
  std::vector<Index> offsets = load_indices(table.view);
  if (offsets[0] < 0)
    check.fail(table.name, " must not be negative, got ", offsets[0], " for sequence 0");
  for (Index b = 0; b + 1 < std::ssize(offsets); ++b) {
    if (offsets[b + 1] < offsets[b]) {
      check.fail(table.name, " must not decrease, got ", offsets[b], " to ", offsets[b + 1],
                 " for sequence ", b);
    }
    if (offsets[b + 1] > tokens) {
      check.fail(table.name, " must stay within the ", tokens, " tokens, got ", offsets[b + 1],
                 " for sequence ", b);
    }
  }
  return offsets;
}

std::vector<Sequence> dense_sequences(Index batch, Index queries, Index keys) {
  std::vector<Sequence> sequences(batch);
  for (Index b = 0; b < batch; ++b) sequences[b] = {.sample = b, .queries = queries, .keys = keys};
  return sequences;
}

std::vector<Sequence> packed_queries(const Checker& check,
                                     const std::optional<TensorView>& cu_seqlens_q, Index tokens) {
  if (!cu_seqlens_q) {
    std::vector<Sequence> sequences(tokens);
    for (Index b = 0; b < tokens; ++b) sequences[b] = {.first_query = b, .queries = 1};
    return sequences;
  }
  const std::vector<Index> offsets = read_offsets(check, {"cu_seqlens_q", *cu_seqlens_q}, tokens);
  if (offsets.front() != 0 || offsets.back() != tokens) {
    check.fail("cu_seqlens_q must run from 0 to the ", tokens, " tokens of q, got ",
               offsets.front(), " to ", offsets.back());
  }
  std::vector<Sequence> sequences(offsets.size() - 1);
  for (Index b = 0; b < std::ssize(sequences); ++b) {
    sequences[b] = {.first_query = offsets[b], .queries = offsets[b + 1] - offsets[b]};
  }
  return sequences;
}

void read_packed_keys(const Checker& check, const TensorView& cu_seqlens_k, Index tokens,
                      std::vector<Sequence>& sequences) {
  const std::vector<Index> offsets = read_offsets(check, {"cu_seqlens_k", cu_seqlens_k}, tokens);
  for (Index b = 0; b < std::ssize(sequences); ++b) {
    sequences[b].first_key = offsets[b];
    sequences[b].keys = offsets[b + 1] - offsets[b];
  }
}

void read_kv_lens(const Checker& check, const TensorView& kv_lens, Index pages, Index page_size,
                  std::vector<Sequence>& sequences) {
  const std::vector<Index> lengths = load_indices(kv_lens);
  for (Index b = 0; b < std::ssize(sequences); ++b) {
    if (lengths[b] < 0 || lengths[b] > kFarthest || ceil_div(lengths[b], page_size) > pages) {
      check.fail("kv_lens must be from 0 to what the table's ", pages, " pages of ", page_size,
                 " hold, got ", lengths[b], " for sequence ", b);
    }
    sequences[b].keys = lengths[b];
  }
}

void read_q_offsets(const Checker& check, std::optional<Index> for_all,
                    const std::optional<TensorView>& each, std::vector<Sequence>& sequences) {
  for (Index b = 0; b < std::ssize(sequences); ++b) {
    Index offset = for_all.value_or(sequences[b].keys - sequences[b].queries);
    if (each) offset = load_index(*each, b * each->strides()[0]);
    if (offset < -kFarthest || offset > kFarthest) {
      check.fail("q_offset must be within 2^58 of zero, got ", offset, " for sequence ", b);
    }
    sequences[b].q_offset = offset;
  }
}

/// Comes last: which pages are read depends on the offsets and the window.
void read_pages(const Checker& check, const TensorView& block_table, Index blocks,
                Problem& problem) {
  const Dims& strides = block_table.strides();
  for (Index b = 0; b < std::ssize(problem.sequences); ++b) {
    Sequence& sequence = problem.sequences[b];
    const Range seen = problem.keys_seen(sequence);
    if (seen.empty()) continue;
    const Range pages{.begin = seen.begin / problem.page_size,
                      .end = ceil_div(seen.end, problem.page_size)};
    sequence.first_key = std::ssize(problem.pages) - pages.begin;
    for (Index page = pages.begin; page < pages.end; ++page) {
      const Index block = load_index(block_table, b * strides[0] + page * strides[1]);
      if (block < 0 || block >= blocks) {
        check.fail("block_table must name one of the cache's ", blocks, " blocks, got ", block,
                   " for page ", page, " of sequence ", b);
      }
      problem.pages.push_back(block);
    }
  }
}

}  // namespace

void read_sequences(const Checker& check, const Context& context, const Call& call,
                    Problem& problem) {
  const auto read = [&](const std::optional<TensorView>& table) {
    return table ? std::optional(cuda::on_host(context, *table)) : std::nullopt;
  };
  const Tables& tables = call.tables;
  const Index tokens = call.q.shape()[1];
  const Dims& keys = call.k.shape();
  std::vector<Sequence>& sequences = problem.sequences;
  sequences = call.dense ? dense_sequences(call.batch, tokens, keys[1])
                         : packed_queries(check, read(tables.cu_seqlens_q), tokens);
  if (const auto offsets = read(tables.cu_seqlens_k))
    read_packed_keys(check, *offsets, keys[1], sequences);
  const auto block_table = read(tables.block_table);
  if (const auto lengths = read(tables.kv_lens); lengths && block_table) {
    problem.page_size = keys[1];
    read_kv_lens(check, *lengths, block_table->shape()[1], problem.page_size, sequences);
  }
  read_q_offsets(check, call.q_offset, read(tables.q_offsets), sequences);
  if (block_table) read_pages(check, *block_table, keys[0], problem);
}

}  // namespace gatherops::attend
