#pragma once

#include <optional>
#include <vector>

#include "core/checker.h"
#include "gatherops/attention.h"
#include "ops/attention/problem.h"

// Reads and checks the tables that say where each sequence lies. Errors name the sequence.

namespace gatherops::attend {

std::vector<Sequence> dense_sequences(Index batch, Index queries, Index keys);

/// From cu_seqlens_q, or one query each without it. Their keys are still to be filled in.
std::vector<Sequence> packed_queries(Checker& check, const std::optional<TensorView>& cu_seqlens_q,
                                     Index tokens);

void read_packed_keys(Checker& check, const TensorView& cu_seqlens_k, Index tokens,
                      std::vector<Sequence>& sequences);

void read_kv_lens(Checker& check, const PagedKv& kv, std::vector<Sequence>& sequences);

void read_q_offsets(Checker& check, const AttentionOptions& options,
                    std::vector<Sequence>& sequences);

/// Comes last: which pages are read depends on the offsets and the window.
void read_pages(const Checker& check, const PagedKv& kv, Problem& problem);

}  // namespace gatherops::attend
