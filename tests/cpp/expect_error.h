#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "gatherops/error.h"

namespace gatherops {

/// Whether `call` throws an Error of this kind whose message contains `text`.
inline testing::AssertionResult fails_with(std::string_view text, const std::function<void()>& call,
                                           Error::Kind kind = Error::Kind::kValue) {
  try {
    call();
  } catch (const Error& error) {
    if (error.kind() == kind && std::string_view(error.what()).find(text) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "it threw: " << error.what();
  }
  return testing::AssertionFailure() << "it did not throw";
}

}  // namespace gatherops
