#pragma once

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

/// Joins anything printable; g++ 12 has no <format>.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

}  // namespace gatherops
