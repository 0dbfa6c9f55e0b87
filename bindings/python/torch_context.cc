#include "torch_context.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <set>
#include <stdexcept>
#include <string>

#include "gatherops/thread_pool.h"

namespace gatherops::python {
namespace {

// From torch's stable C interface, torch/csrc/stable/c/shim.h. Both return 0 on success.
using RangeFunction = void (*)(std::int64_t begin, std::int64_t end, void* state);
std::int32_t (*torch_parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                                   RangeFunction function, void* state) = nullptr;
std::int32_t (*torch_get_num_threads)(std::uint32_t* count) = nullptr;

// Before 2.10 there is no such interface, and torch's loops are inline calls of its OpenMP library.
void (*openmp_parallel)(void (*function)(void*), void* state, unsigned threads,
                        unsigned flags) = nullptr;
int (*aten_get_num_threads)() = nullptr;

std::atomic<bool> forked{false};
std::atomic<CpuBackend> forced_backend{CpuBackend::kAuto};
std::atomic<const char*> forced_kernels{""};

class TorchExecutor final : public Executor {
 public:
  [[nodiscard]] int num_threads() const override {
    if (torch_parallel_for == nullptr) return aten_get_num_threads();
    std::uint32_t count = 1;
    return torch_get_num_threads(&count) == 0 ? static_cast<int>(count) : 1;
  }

  void run(int count, Job job, void* state) override {
    // OpenMP hangs in a forked child if the parent had used it.
    if (forked) return pool_after_fork_.run(count, job, state);
    if (torch_parallel_for == nullptr) return run_on_openmp(count, job, state);

    struct Call {
      Job job;
      void* state;
    } call{.job = job, .state = state};
    const RangeFunction run_range = [](std::int64_t begin, std::int64_t end, void* opaque) {
      const Call& inner = *static_cast<Call*>(opaque);
      for (auto index = static_cast<int>(begin); index < end; ++index)
        inner.job(inner.state, index);
    };
    if (torch_parallel_for(0, count, 1, run_range, &call) != 0) {
      throw std::runtime_error("gatherops: torch could not run its thread pool");
    }
  }

 private:
  void run_on_openmp(int count, Job job, void* state) const {
    struct Jobs {
      Job job;
      void* state;
      int count;
      std::atomic<int> next;
    } jobs{job, state, count, 0};
    const auto take_jobs = [](void* opaque) {
      Jobs& all = *static_cast<Jobs*>(opaque);
      for (int index = all.next++; index < all.count; index = all.next++) all.job(all.state, index);
    };
    // All of torch's threads, since OpenMP would end those that a smaller team leaves out.
    openmp_parallel(take_jobs, &jobs, count > 1 ? num_threads() : 1, 0);
  }

  ThreadPool pool_after_fork_;
};

template <class Function>
void resolve(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(library != nullptr ? dlsym(library, name) : nullptr);
  if (function == nullptr) {
    throw nb::import_error(("gatherops could not find " + std::string(name) + " in torch").c_str());
  }
}

}  // namespace

void connect_threads(const nb::module_& torch) {
  const nb::object path = torch.attr("_C").attr("__file__");
  const nb::bytes encoded(nb::module_::import_("os").attr("fsencode")(path));
  void* const library = dlopen(encoded.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library != nullptr && dlsym(library, "torch_parallel_for") != nullptr) {
    resolve(library, "torch_parallel_for", torch_parallel_for);
    resolve(library, "torch_get_num_threads", torch_get_num_threads);
  } else {
    resolve(library, "GOMP_parallel", openmp_parallel);
    resolve(library, "_ZN2at15get_num_threadsEv", aten_get_num_threads);
  }
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

Context torch_context() {
  // Never destroyed: a daemon thread may be inside a call at exit.
  static auto* const executor = new TorchExecutor();
  return {.executor = executor, .cpu_backend = forced_backend, .kernels = forced_kernels.load()};
}

void force_cpu_backend(CpuBackend backend) { forced_backend = backend; }

void force_kernels(const std::string& names) {
  // Kept for ever, as a call on another thread may still be reading the last.
  static auto* const lists = new std::set<std::string>();
  forced_kernels = lists->insert(names).first->c_str();
}

}  // namespace gatherops::python
