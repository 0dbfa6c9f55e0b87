#pragma once

#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "conformance/harness.h"

namespace gatherops::conformance {

/// Slow builds set GATHEROPS_TEST_EVERY=N, to run about one case in N.
inline int sampling_period() {
  const char* const text = std::getenv("GATHEROPS_TEST_EVERY");
  return text != nullptr ? std::stoi(text) : 1;
}

/// Drawn, as a fixed step would miss the kinds of case that take turns.
inline std::vector<int> sampled_cases(const Suite& suite) {
  std::mt19937 random(suite.cases);
  std::vector<int> indices;
  for (int index = 0; index < suite.cases; ++index) {
    if (random() % sampling_period() == 0) indices.push_back(index);
  }
  return indices;
}

}  // namespace gatherops::conformance
