#pragma once

#include <array>
#include <initializer_list>
#include <iosfwd>
#include <string_view>

#include "core/arithmetic.h"

namespace gatherops {

/// How a chooser sets a kernel up for one call: a few named numbers, which print as
/// "head=128 splits=4".
class Config {
 public:
  struct Setting {
    std::string_view name;
    Index value;
  };

  Config() = default;
  Config(std::initializer_list<Setting> settings);

  /// Throws std::logic_error for a name that is not set.
  Index operator[](std::string_view name) const;

  [[nodiscard]] const Setting* begin() const { return settings_.data(); }
  [[nodiscard]] const Setting* end() const { return settings_.data() + size_; }

 private:
  std::array<Setting, 8> settings_{};
  std::size_t size_ = 0;
};

std::ostream& operator<<(std::ostream& out, const Config& config);

}  // namespace gatherops
