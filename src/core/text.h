#pragma once

#include <cctype>
#include <ostream>
#include <sstream>
#include <string>

#include "gatherops/tensor.h"

namespace gatherops {

inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

inline std::ostream& operator<<(std::ostream& out, Device device) {
  return device.type == DeviceType::kCpu ? out << "cpu" : out << "cuda:" << device.index;
}

inline std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (int axis = 0; axis < dims.size(); ++axis) out << (axis > 0 ? ", " : "") << dims[axis];
  return out << ']';
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return lower;
}

/// Joins anything printable; g++ 12 has no <format>.
template <class... Pieces>
std::string concat(const Pieces&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

}  // namespace gatherops
