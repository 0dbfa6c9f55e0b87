#include "core/config.h"

#include <stdexcept>

#include "core/text.h"

namespace gatherops {

Config::Config(std::initializer_list<Setting> settings) {
  for (const Setting& setting : settings) settings_.at(size_++) = setting;
}

Index Config::operator[](std::string_view name) const {
  for (const Setting& setting : *this) {
    if (setting.name == name) return setting.value;
  }
  throw std::logic_error(concat("gatherops: a kernel asked for ", name, " in {", *this, "}"));
}

std::ostream& operator<<(std::ostream& out, const Config& config) {
  for (const Config::Setting& setting : config) {
    out << (&setting == config.begin() ? "" : " ") << setting.name << '=' << setting.value;
  }
  return out;
}

}  // namespace gatherops
