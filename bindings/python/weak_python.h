#pragma once

// Python's headers declare all their names through these two, and keep earlier definitions.
// NOLINTBEGIN(readability-identifier-naming, bugprone-macro-parentheses)
#define PyAPI_FUNC(type) __attribute__((weak, visibility("default"))) type
#define PyAPI_DATA(type) extern __attribute__((weak, visibility("default"))) type
// NOLINTEND(readability-identifier-naming, bugprone-macro-parentheses)
