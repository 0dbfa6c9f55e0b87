// The library's one entry point. No exception may cross it, nor any of the callbacks.

#include <algorithm>
#include <deque>
#include <exception>
#include <span>
#include <string>

#include "cuda/runtime.h"
#include "operators.h"

namespace gatherops::ort {
namespace {

constexpr std::string_view kCudaProvider = "CUDAExecutionProvider";

template <class Body>
OrtStatus* as_status(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    return api->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_FAIL, error.what());
  }
}

struct Node {
  Kernel kernel;
  std::string_view inputs;
  bool on_gpu;
};

/// What the letters F and C stand for.
struct Types {
  ONNXTensorElementDataType floating;
  ONNXTensorElementDataType index;
};

/// One operator, for one choice of types on one execution provider.
class Registration : public OrtCustomOp {
 public:
  Registration(Operator op, Types types, bool on_gpu)
      : OrtCustomOp{}, op_(std::move(op)), types_(types), on_gpu_(on_gpu) {
    version = kApiVersion;
    describe_tensors();
    GetName = [](Self self) { return of(self).op_.name; };
    GetExecutionProviderType = [](Self self) {
      return of(self).on_gpu_ ? kCudaProvider.data() : "CPUExecutionProvider";
    };
    CreateKernelV2 = [](Self self, const OrtApi*, const OrtKernelInfo* info, void** node) {
      return as_status([&] {
        *node =
            new Node{of(self).op_.create(Attributes(info)), of(self).op_.inputs, of(self).on_gpu_};
      });
    };
    KernelComputeV2 = [](void* opaque, OrtKernelContext* run) {
      const Node& node = *static_cast<Node*>(opaque);
      return as_status([&] { node.kernel(Run(run, node.inputs, node.on_gpu)); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }

 private:
  using Self = const OrtCustomOp*;

  static const Registration& of(Self self) { return *static_cast<const Registration*>(self); }

  void describe_tensors() {
    GetInputTypeCount = [](Self self) { return of(self).op_.inputs.size(); };
    GetOutputTypeCount = [](Self self) { return of(self).op_.outputs.size(); };
    GetInputType = [](Self self, std::size_t i) {
      return of(self).type_of(of(self).op_.inputs[i]);
    };
    GetOutputType = [](Self self, std::size_t i) {
      return of(self).type_of(of(self).op_.outputs[i]);
    };
    GetInputCharacteristic = [](Self self, std::size_t i) {
      return i < of(self).op_.required ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
    };
    GetOutputCharacteristic = [](Self, std::size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetInputMemoryType = [](Self self, std::size_t i) {
      return of(self).op_.inputs[i] == 'h' ? OrtMemTypeCPUInput : OrtMemTypeDefault;
    };
  }

  [[nodiscard]] ONNXTensorElementDataType type_of(char letter) const {
    if (letter == 'i') return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
    if (letter == 'l') return ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
    if (letter == 'b') return ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;
    if (letter == 'C') return types_.index;
    if (letter == 'W' && types_.floating != ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE)
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    return letter == 'F' || letter == 'W' ? types_.floating
                                          : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  }

  Operator op_;
  Types types_;
  bool on_gpu_;
};

/// Otherwise our nodes run on the CPU, beside the session's other providers.
bool can_run_on_cuda(const OrtApiBase& base) {
  char** providers = nullptr;
  int count = 0;
  check(api->GetAvailableProviders(&providers, &count));
  const bool has_provider = std::ranges::count(std::span(providers, count), kCudaProvider) > 0;
  check(api->ReleaseAvailableProviders(providers, count));
  return has_provider && cuda::has_supported_card() && base.GetApi(kCudaApiVersion) != nullptr;
}

/// Never released, as a session may use it until the process ends.
OrtCustomOpDomain* new_domain(bool with_cuda) {
  const std::vector floats{
      ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
      ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE};
  const std::vector indices{ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
                            ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64};
  static auto& registrations = *new std::deque<Registration>();
  OrtCustomOpDomain* domain = nullptr;
  check(api->CreateCustomOpDomain("gatherops", &domain));
  std::vector<Operator> operators = described_operators();
  for (Operator& op : map_and_conv_operators()) operators.push_back(std::move(op));
  for (const Operator& op : operators) {
    const auto choices = [&](char letter, const auto& all) {
      return std::span(all).first(op.inputs.find(letter) != std::string::npos ? all.size() : 1);
    };
    for (const ONNXTensorElementDataType floating : choices('F', floats)) {
      for (const ONNXTensorElementDataType index : choices('C', indices)) {
        const Types types{floating, index};
        check(api->CustomOpDomain_Add(domain, &registrations.emplace_back(op, types, false)));
        if (with_cuda)
          check(api->CustomOpDomain_Add(domain, &registrations.emplace_back(op, types, true)));
      }
    }
  }
  return domain;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): ONNX Runtime looks for this name.
extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const OrtApiBase* base) {
  static const OrtApi* const found = api = base->GetApi(kApiVersion);
  if (found == nullptr)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "gatherops needs ONNX Runtime 1.17 or later");
  return as_status([&] {
    static OrtCustomOpDomain* const domain = new_domain(can_run_on_cuda(*base));
    check(api->AddCustomOpDomain(options, domain));
  });
}

}  // namespace gatherops::ort
