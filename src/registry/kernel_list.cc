#include "frontend/kernel_list.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/text.h"
#include "gatherops/error.h"
#include "registry/operators.h"

namespace gatherops {
namespace {

std::string_view known_name(std::string_view name, std::string_view source) {
  // Never destroyed: other threads and static destructors may still call in at exit.
  static const auto& all = *new std::vector(list_kernels(CpuBackend::kReference, std::nullopt));
  const auto found = std::ranges::find(all, lower_case(name), &KernelInfo::name);
  if (found != all.end()) return found->name;
  std::string known;
  for (const KernelInfo& kernel : all) known += concat(known.empty() ? "" : ", ", kernel.name);
  throw Error(Error::Kind::kValue,
              concat(source, " must name known kernels (", known, "), got '", name, "'"));
}

}  // namespace

std::vector<KernelInfo> list_kernels(CpuBackend cpu,
                                     const std::optional<cuda::Capabilities>& card) {
  KernelList list{.cpu = cpu, .card = card};
#define GATHEROPS_ADD_KERNELS(name) \
  list.op = #name;                  \
  name##_kernels(list);
  GATHEROPS_FOR_EACH_OPERATOR(GATHEROPS_ADD_KERNELS)
#undef GATHEROPS_ADD_KERNELS
  return list.kernels;
}

std::vector<std::string_view> kernels_named(std::string_view list, std::string_view source) {
  constexpr std::string_view kSeparators = ", \t\r\n";
  std::vector<std::string_view> names;
  for (auto begin = list.find_first_not_of(kSeparators); begin != std::string_view::npos;) {
    const auto end = list.find_first_of(kSeparators, begin);
    names.push_back(known_name(list.substr(begin, end - begin), source));
    begin = list.find_first_not_of(kSeparators, end);
  }
  return names;
}

const std::vector<std::string_view>& default_preferred_kernels() {
  static const auto& names = *[] {
    const char* const list = std::getenv("GATHEROPS_KERNELS");
    return new std::vector(kernels_named(list != nullptr ? list : "", "GATHEROPS_KERNELS"));
  }();
  return names;
}

}  // namespace gatherops
