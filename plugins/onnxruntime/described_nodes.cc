// The nodes that follow from an OpDef.

#include "operators.h"
#include "registry/operators.h"

namespace gatherops::ort {
namespace {

class NodeFrame final : public Frame {
 public:
  NodeFrame(const OpDef& def, const Run& run) : Frame(def), run_(run) {}

 private:
  MutableTensorView result_at(std::size_t index, const Dims& shape) override {
    return run_.output(index, shape);
  }
  void set_result_at(std::size_t index, const Tensor& tensor) override {
    run_.copy_to_output(index, tensor);
  }

  const Run& run_;
};

Frame::Value read_attribute(const Attributes& attributes, const Parameter& parameter) {
  if (parameter.is_node_input()) return {};
  const std::string name(parameter.name);
  if (parameter.kind == Parameter::Kind::kFlag || parameter.kind == Parameter::Kind::kInteger) {
    if (const auto number = attributes.integer(name.c_str())) return *number;
  } else if (auto numbers = attributes.integers(name.c_str())) {
    return *std::move(numbers);
  }
  return {};
}

Frame::Value read_input(const Run& run, std::size_t index, const Parameter& parameter) {
  const std::optional<TensorView> view = run.optional_input(index);
  if (!view) return {};
  if (parameter.kind == Parameter::Kind::kInteger) return run.numbers<std::int64_t>(index, 1)[0];
  if (parameter.kind == Parameter::Kind::kReal) return run.numbers<double>(index, 1)[0];
  if (parameter.kind == Parameter::Kind::kReals) {
    const auto numbers = run.numbers<double>(index, parameter.count);
    return Frame::Reals(numbers.begin(), numbers.end());
  }
  // No call that has a node writes to an argument.
  return MutableTensorView(const_cast<void*>(view->data()), view->dtype(), view->shape(),
                           view->strides(), view->device());
}

Kernel described_node(const OpDef& def, const Attributes& attributes) {
  std::vector<Frame::Value> settings;
  settings.reserve(def.parameters.size());
  for (const Parameter& parameter : def.parameters)
    settings.push_back(read_attribute(attributes, parameter));
  return [&def, settings, inputs = def.node_inputs()](const Run& run) {
    NodeFrame frame(def, run);
    for (std::size_t i = 0; i < settings.size(); ++i) frame.set(i, settings[i]);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      frame.set(inputs[i], read_input(run, i, def.parameters[inputs[i]]));
    }
    def.run(run.context(), frame);
  };
}

char letter_of(const Result& result) {
  if (!result.dtype) return result.is_coordinates ? 'C' : result.is_widened ? 'W' : 'F';
  return result.dtype == DType::kBool ? 'b' : result.dtype == DType::kInt32 ? 'i' : 'l';
}

Operator operator_of(const OpDef& def) {
  Operator op{def.node, "", 0, "",
              [&def](const Attributes& attributes) { return described_node(def, attributes); }};
  for (const std::size_t index : def.node_inputs()) {
    const Parameter& input = def.parameters[index];
    const bool on_host = input.is_on_host || input.kind != Parameter::Kind::kTensor;
    op.inputs += input.is_coordinates ? 'C' : op.inputs.empty() ? 'F' : on_host ? 'h' : 'x';
    if (!input.is_optional) ++op.required;
  }
  for (const Result& result : def.results) op.outputs += letter_of(result);
  return op;
}

}  // namespace

std::vector<Operator> described_operators() {
  std::vector<Operator> operators;
  for (const OpDef& def : all_calls()) {
    if (def.node != nullptr) operators.push_back(operator_of(def));
  }
  return operators;
}

}  // namespace gatherops::ort
