#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>

/// Makes a mistake in a process of its own, which must fail and print a match of `complaint`.
inline void expect_noticed(const char* complaint, const std::function<void()>& mistake) {
  const auto has_failed = [](int status) { return status != 0; };
  EXPECT_EXIT((mistake(), std::exit(0)), has_failed, complaint);
}
