#include "ops/attention/sequences.h"

#include <variant>

#include "core/element.h"

namespace gatherops::attend {
namespace {

/// Offsets that start at 0 or later, never decrease and end within `tokens`.
std::vector<Index> read_offsets(Checker& check, const Argument& table, Index tokens) {
  std::vector<Index> offsets = check.index_vector(table, "[B + 1]");
  if (offsets.empty()) check.fail(table.name, " must have shape [B + 1], got [0]");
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

}  // namespace

std::vector<Sequence> dense_sequences(Index batch, Index queries, Index keys) {
  std::vector<Sequence> sequences(batch);
  for (Index b = 0; b < batch; ++b) sequences[b] = {.sample = b, .queries = queries, .keys = keys};
  return sequences;
}

std::vector<Sequence> packed_queries(Checker& check, const std::optional<TensorView>& cu_seqlens_q,
                                     Index tokens) {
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

void read_packed_keys(Checker& check, const TensorView& cu_seqlens_k, Index tokens,
                      std::vector<Sequence>& sequences) {
  const Argument table{"cu_seqlens_k", cu_seqlens_k};
  const std::vector<Index> offsets = read_offsets(check, table, tokens);
  check.shape(table, {std::ssize(sequences) + 1}, "[B + 1]");
  for (Index b = 0; b < std::ssize(sequences); ++b) {
    sequences[b].first_key = offsets[b];
    sequences[b].keys = offsets[b + 1] - offsets[b];
  }
}

void read_kv_lens(Checker& check, const PagedKv& kv, std::vector<Sequence>& sequences) {
  const Index batch = std::ssize(sequences);
  const std::vector<Index> lengths = check.index_vector({"kv_lens", kv.kv_lens}, "[B]");
  check.shape({"kv_lens", kv.kv_lens}, {batch}, "[B], where B is T without cu_seqlens_q,");
  const Argument table{"block_table", kv.block_table};
  check.input(table);
  check.index(table);
  check.rank(table, 2, "[B, pages]");
  const Index pages = kv.block_table.shape()[1];
  check.shape(table, {batch, pages}, "[B, pages]");

  const Index page_size = kv.k_cache.shape()[1];
  if (page_size < 1) check.fail("k_cache must have a page size of at least 1, got ", page_size);
  for (Index b = 0; b < batch; ++b) {
    if (lengths[b] < 0 || lengths[b] > kFar || ceil_div(lengths[b], page_size) > pages) {
      check.fail("kv_lens must be from 0 to what the table's ", pages, " pages of ", page_size,
                 " hold, got ", lengths[b], " for sequence ", b);
    }
    sequences[b].keys = lengths[b];
  }
}

void read_q_offsets(Checker& check, const AttentionOptions& options,
                    std::vector<Sequence>& sequences) {
  const Index batch = std::ssize(sequences);
  std::optional<TensorView> each;
  if (const auto* tensor = std::get_if<TensorView>(&options.q_offset)) {
    check.input({"q_offset", *tensor});
    check.index({"q_offset", *tensor});
    each = check.broadcast({"q_offset", *tensor}, {batch}, "[B]");
  }
  for (Index b = 0; b < batch; ++b) {
    Index offset = sequences[b].keys - sequences[b].queries;
    if (const auto* number = std::get_if<Index>(&options.q_offset)) offset = *number;
    if (each) offset = load_index(*each, b * each->strides()[0]);
    if (offset < -kFar / 4 || offset > kFar / 4) {
      check.fail("q_offset must be within 2^58 of zero, got ", offset, " for sequence ", b);
    }
    sequences[b].q_offset = offset;
  }
}

void read_pages(const Checker& check, const PagedKv& kv, Problem& problem) {
  const Index blocks = kv.k_cache.shape()[0];
  const Dims& strides = kv.block_table.strides();
  problem.page_size = kv.k_cache.shape()[1];
  for (Index b = 0; b < std::ssize(problem.sequences); ++b) {
    Sequence& sequence = problem.sequences[b];
    const Range seen = problem.keys_seen(sequence, {.begin = 0, .end = sequence.queries});
    if (seen.empty()) continue;
    const Range pages{.begin = seen.begin / problem.page_size,
                      .end = ceil_div(seen.end, problem.page_size)};
    sequence.first_key = std::ssize(problem.pages) - pages.begin;
    for (Index page = pages.begin; page < pages.end; ++page) {
      const Index block = load_index(kv.block_table, b * strides[0] + page * strides[1]);
      if (block < 0 || block >= blocks) {
        check.fail("block_table must name one of the cache's ", blocks, " blocks, got ", block,
                   " for page ", page, " of sequence ", b);
      }
      problem.pages.push_back(block);
    }
  }
}

}  // namespace gatherops::attend
