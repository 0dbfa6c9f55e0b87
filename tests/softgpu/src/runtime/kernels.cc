#include "runtime/kernels.h"

#include <cxxabi.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <list>

#include "runtime/fatbin.h"

namespace softgpu {
namespace {

struct Binary {
  std::unique_ptr<Module> module;
  std::unordered_map<std::string, int> registers;
};

std::unordered_map<const void*, Kernel>& kernels() {
  static auto* const all = new std::unordered_map<const void*, Kernel>();
  return *all;
}

const Binary& binary_of(const void* fatbin) {
  static auto& all = *new std::unordered_map<const void*, Binary>();
  const auto [entry, is_new] = all.try_emplace(fatbin);
  if (is_new) {
    const int architecture = settings().card.architecture;
    if (auto text = ptx_in(fatbin, architecture))
      entry->second.module = std::make_unique<Module>(std::move(*text));
    entry->second.registers = registers_in(fatbin, architecture);
  }
  return entry->second;
}

std::list<Module>& loose_modules() {
  static auto* const all = [] {
    auto* const modules = new std::list<Module>();
    for (Lexer folders(settings().ptx_folders); !folders.rest().empty();) {
      for (const auto& file : std::filesystem::directory_iterator(folders.until(':'))) {
        if (file.path().extension() == ".ptx")
          modules->emplace_back(concat(std::ifstream(file.path()).rdbuf()));
      }
    }
    return modules;
  }();
  return *all;
}

std::string readable(const char* symbol) {
  char* const demangled = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  std::string name = demangled != nullptr ? demangled : symbol;
  std::free(demangled);
  for (const std::string_view noise : {"(anonymous namespace)::", "void "}) {
    for (std::size_t at; (at = name.find(noise)) != name.npos;) name.erase(at, noise.size());
  }
  return name.substr(0, 240);
}

}  // namespace

Kernel& load_kernel(const void* host_function) {
  const auto found = kernels().find(host_function);
  if (found == kernels().end()) refuse_loudly(cudaErrorInvalidDeviceFunction, "an unknown kernel");
  Kernel& kernel = found->second;
  if (kernel.program) return kernel;
  kernel.name = readable(kernel.symbol);
  const Binary& binary = binary_of(kernel.fatbin);
  Module* module = binary.module.get();
  for (Module& loose : loose_modules()) {
    if (loose.function(kernel.symbol) == nullptr) continue;
    module = &loose;
    break;
  }
  if (module == nullptr || module->function(kernel.symbol) == nullptr)
    refuse_loudly(cudaErrorNoKernelImageForDevice, concat("there is no PTX for ", kernel.name));
  if (module->is_specific() && module->architecture() != settings().card.architecture)
    refuse_loudly(cudaErrorNoKernelImageForDevice, concat("this card cannot run ", kernel.name));
  if (const auto count = binary.registers.find(kernel.symbol); count != binary.registers.end())
    kernel.registers = count->second;
  kernel.program = std::make_unique<Program>(decode(*module, *module->function(kernel.symbol)));
  return kernel;
}

std::vector<std::string> unlaunched_functions() {
  std::vector<std::string> names;
  for (const auto& [host_function, kernel] : kernels()) {
    if (!kernel.was_launched) names.push_back(readable(kernel.symbol));
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace softgpu

// What nvcc's generated code calls when a library loads. A fatbin's handle is its address.

SOFTGPU_EXPORT void* __cudaRegisterFatBinary(void* fatbin) { return fatbin; }
SOFTGPU_EXPORT void __cudaRegisterFatBinaryEnd(void*) {}
SOFTGPU_EXPORT void __cudaUnregisterFatBinary(void*) {}
SOFTGPU_EXPORT void __cudaRegisterVar() {}
SOFTGPU_EXPORT char __cudaInitModule(void*) { return 1; }

SOFTGPU_EXPORT void __cudaRegisterFunction(void* fatbin, const void* host_function,
                                           const char* symbol) {
  const std::scoped_lock locked(softgpu::api_lock());
  softgpu::kernels()[host_function] = {fatbin, symbol};
}

SOFTGPU_EXPORT cudaError_t __cudaGetKernel(const void** handle, const void* host_function) {
  return *handle = host_function, cudaSuccess;
}
