#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string_view>

#include "core/config.h"

namespace gatherops {

/// For Kernel::by_default: the kernel runs only where it is asked for by name.
constexpr std::nullptr_t kOffByDefault = nullptr;

/// One back end's kernels for one call, best first. Choosing is plain host code that touches no
/// device, so a test can ask what any card or processor would run.
template <class CallType, class CapabilitiesType, class Where, class Result>
class Chooser {
 public:
  using Call = CallType;
  using Capabilities = CapabilitiesType;
  using Entry = Result(Where&, const Call&, const Config&);

  struct Kernel {
    std::string_view name;
    Entry* run = nullptr;
    /// Whether the machine has its instructions.
    bool (*runs_on)(const Capabilities&) = [](const Capabilities&) { return true; };
    /// Whether it gives the right answer to a call.
    bool (*supports)(const Call&, const Capabilities&) = always;
    /// Whether to take it, unasked, before the kernels below it.
    bool (*by_default)(const Call&, const Capabilities&) = always;
    Config (*configure)(const Call&, const Capabilities&) = no_config;

    [[nodiscard]] bool applies(const Call& call, const Capabilities& capabilities) const {
      return runs_on(capabilities) && supports(call, capabilities);
    }
  };

  struct Choice {
    const Kernel* kernel;
    Config config;
  };

  consteval Chooser(std::initializer_list<Kernel> kernels) noexcept {
    for (const Kernel& kernel : kernels) kernels_[count_++] = kernel;
  }

  [[nodiscard]] std::span<const Kernel> kernels() const { return {kernels_.data(), count_}; }

  /// The first of `preferred` that applies, or else the first default that does.
  [[nodiscard]] Choice choose(const Call& call, const Capabilities& capabilities,
                              std::span<const std::string_view> preferred = {}) const {
    for (const std::string_view name : preferred) {
      for (const Kernel& kernel : kernels()) {
        if (kernel.name == name && kernel.applies(call, capabilities)) {
          return {&kernel, kernel.configure(call, capabilities)};
        }
      }
    }
    for (const Kernel& kernel : kernels()) {
      if (kernel.by_default != kOffByDefault && kernel.applies(call, capabilities) &&
          kernel.by_default(call, capabilities)) {
        return {&kernel, kernel.configure(call, capabilities)};
      }
    }
    throw std::logic_error("gatherops: a chooser's last kernel must take every call");
  }

 private:
  static bool always(const Call& /*call*/, const Capabilities& /*capabilities*/) { return true; }
  static Config no_config(const Call& /*call*/, const Capabilities& /*capabilities*/) { return {}; }

  std::array<Kernel, 8> kernels_{};
  std::size_t count_ = 0;
};

}  // namespace gatherops

/// Opens a kernel's line in `chooser`. It declares `entry`, the function that runs the kernel and
/// gives it its name, so a new kernel needs no header.
#define GATHEROPS_KERNEL(chooser, entry)   \
  .name = #entry, .run = []() noexcept {   \
    extern decltype(chooser)::Entry entry; \
    return &(entry);                       \
  }()
