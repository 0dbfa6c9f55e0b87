#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings.h"
#include "conformance/harness.h"
#include "core/simulation.h"
#include "cuda/faults.h"
#include "cuda/runtime.h"
#include "cuda/sm90/probe.h"
#include "frontend/dispatcher.h"
#include "frontend/kernel_list.h"
#include "probes/probes.h"
#include "simd/backends.h"
#include "tensors.h"
#include "torch_context.h"

namespace gatherops::python {
namespace {

void bind_backends(nb::module_& module) {
  module.def("available_backends", [] {
    std::vector<std::string_view> names;
    for (const CpuBackend backend : available_cpu_backends()) names.push_back(name_of(backend));
    return names;
  });
  module.def("current_backend",
             [] { return name_of(Checker("gatherops").cpu_backend(torch_context())); });
  module.def(
      "force_backend",
      [](const std::optional<std::string>& name) {
        force_cpu_backend(name ? simd::backend_named(*name, "force_backend") : CpuBackend::kAuto);
      },
      nb::arg("name").none());
  module.attr("cuda_architectures") = cuda::architectures();
  module.def("cuda_refusal", cuda::refusal, nb::arg("device") = 0);
  module.def("throw_recorded_fault", cuda::throw_recorded_fault, nb::arg("device"));
  module.attr("compiler") =
#ifdef __clang__
      __VERSION__;
#else
      "GCC " __VERSION__;
#endif
}

void bind_kernels(nb::module_& module) {
  module.def("kernels", [](std::string_view backend, bool with_card) {
    const auto card = with_card ? std::optional(cuda::capabilities(0)) : std::nullopt;
    nb::list list;
    for (const KernelInfo& kernel : list_kernels(simd::backend_named(backend, "kernels"), card)) {
      list.append(nb::make_tuple(kernel.name, kernel.op, kernel.call,
                                 kernel.device == DeviceType::kCuda ? "cuda" : "cpu",
                                 kernel.on_by_default, kernel.can_run));
    }
    return list;
  });
  module.def("preferred_kernels", default_preferred_kernels);
  module.def("kernels_named", kernels_named);
  module.def("force_kernels", force_kernels);
  module.def("kernels_of", [](const nb::callable& call) {
    const KernelLog log;
    call();
    return std::pair(log.chosen, log.applicable);
  });
}

void bind_conformance(nb::module_& module) {
  module.def("conformance_suites", [] {
    std::vector<std::tuple<std::string_view, std::string_view, int, bool>> suites;
    for (const conformance::Operator& op : conformance::all_operators()) {
      for (const auto& suite : op.suites)
        suites.emplace_back(suite.name, op.name, suite.cases, suite.only_for_gpus);
    }
    return suites;
  });
  module.def("probe_sm90", cuda::sm90::probe, nb::call_guard<nb::gil_scoped_release>());
  module.def("run_conformance_case", [](std::size_t suite, unsigned short index, bool on_gpu) {
    const bool torch_has_gpu =
        on_gpu && nb::cast<bool>(nb::module_::import_("torch.cuda").attr("is_available")());
    const Context host = torch_has_gpu ? context_on(0) : Context{};
    const nb::gil_scoped_release unlocked;
    std::vector<std::tuple<std::string_view, double, std::string, std::set<std::string_view>>>
        verdicts;
    const conformance::Case test = conformance::all_suites().at(suite).make_case(index);
    for (const auto& verdict : on_gpu ? std::vector{run_case_on_gpu(test, host)} : run_case(test)) {
      verdicts.emplace_back(verdict.backend, verdict.worst_error, verdict.failure, verdict.kernels);
    }
    return verdicts;
  });
}

void bind_probes(nb::module_& module) {
  module.def("probe_multiply_add", [](Index rounds) {
    const Context context = torch_context();
    return probes::multiply_add(context, context.executor->num_threads(), rounds).count;
  });
  module.def("simulate", [](const nb::callable& call, int threads) {
    const SimulatedThreads simulation(threads);
    const nb::object results = call();
    nb::list regions;
    for (const auto& region : simulation.regions()) {
      regions.append(nb::make_tuple(region.where.file_name(), region.where.line(), region.tasks,
                                    region.before, region.work, region.makespan));
    }
    return std::tuple(results, regions, simulation.serial_seconds(), simulation.peak_scratch());
  });
  module.def("probe_read", [](nb::handle tensor) {
    const TensorView data = Borrower("probe_read")("data", tensor);
    Checker check("probe_read");
    check.input({.name = "data", .view = data});
    if (data.dtype() != DType::kFloat32 || data.strides() != Dims{1} || check.on_gpu()) {
      check.fail("data must be a contiguous float32 vector on the CPU");
    }
    const Context context = torch_context();
    return probes::read(
        context, context.executor->num_threads(),
        {static_cast<const float*>(data.data()), static_cast<std::size_t>(data.shape()[0])});
  });
}

}  // namespace

void bind_tools(nb::module_& module) {
  bind_backends(module);
  bind_kernels(module);
  bind_conformance(module);
  bind_probes(module);
}

}  // namespace gatherops::python
