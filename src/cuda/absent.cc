// Stands in for runtime.cc in a build without CUDA. The checks refuse every CUDA tensor, so nothing
// else here is reached.

#include <stdexcept>

#include "cuda/runtime.h"
#include "cuda/sm90/probe.h"

namespace gatherops::cuda {
namespace {

[[noreturn]] void absent() { throw std::logic_error("gatherops: this build has no CUDA back end"); }

}  // namespace

std::string architectures() { return {}; }  // NOLINT(modernize-use-string-view)

std::optional<std::string> refusal(int /*device*/) {
  return "this build has no CUDA back end, because " GATHEROPS_WHY_NO_CUDA;
}

bool has_supported_card() { return false; }
Capabilities capabilities(int) { absent(); }
bool is_capturing(int, void*) { absent(); }
std::optional<void*> DeviceScope::enter(int) { absent(); }
void DeviceScope::leave(void*) noexcept {}
void* allocate(std::size_t, void*) { absent(); }
void release(void*, int, std::optional<void*>) noexcept {}
void fill(void*, int, std::size_t, void*) { absent(); }
void copy_and_wait(void*, const void*, std::size_t, void*) { absent(); }
void* map_host_page(void*, std::size_t) { absent(); }
void launch(const Launch&) { absent(); }
std::vector<std::string> sm90::probe() { absent(); }

}  // namespace gatherops::cuda
