#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)
namespace gatherops {

/// A call's arguments break a rule. Thrown before anything is written; the message names the
/// operator, the argument, the rule and the value received.
class Error : public std::invalid_argument {
 public:
  enum class Kind : std::uint8_t {
    kDType,  ///< TypeError in Python.
    kValue,  ///< ValueError in Python.
  };

  Error(Kind kind, const std::string& message) : std::invalid_argument(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace gatherops
#pragma GCC visibility pop
