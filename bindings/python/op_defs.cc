// Binds every call that has an OpDef.

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <vector>

#include "bindings.h"
#include "frontend/checker.h"
#include "registry/operators.h"
#include "tensors.h"
#include "torch_factory.h"

namespace gatherops::python {
namespace {

bool is_named_tuple(nb::handle object) {
  static const nb::handle fields = PyUnicode_InternFromString("_fields");
  return nb::isinstance<nb::tuple>(object) && nb::hasattr(object.type(), fields);
}

class PythonFrame final : public Frame {
 public:
  PythonFrame(const OpDef& def, const Borrower& borrow) : Frame(def), def_(def), borrow_(borrow) {}

  /// In the order of the parameters. A tuple in the place of a tensor is a group of arguments.
  void read_arguments(const nb::tuple& arguments) {
    for (const nb::handle argument : arguments) {
      const Parameter& parameter = def_.parameters.at(read_);
      if (parameter.kind == Parameter::Kind::kTensor && is_named_tuple(argument)) {
        read_arguments(nb::borrow<nb::tuple>(argument));
        continue;
      }
      if (!(parameter.is_optional && argument.is_none())) set(read_, value_of(parameter, argument));
      ++read_;
    }
  }

  /// Python makes the results whose shapes are known, with the same function as for fake tensors.
  void read_results(const nb::args& results) {
    results_.reserve(def_.results.size());
    for (const nb::handle result : results) {
      results_.emplace_back(borrow_(def_.results.at(results_.size()).name, result));
    }
  }

  [[nodiscard]] nb::object made_results() const {
    nb::list objects;
    for (const auto& tensor : made_)
      objects.append(tensor ? TorchFactory::object_of(*tensor) : nb::none());
    return objects.size() == 1 ? nb::object(objects[0]) : nb::tuple(objects);
  }

 private:
  template <class T>
  [[nodiscard]] T converted(const Parameter& parameter, nb::handle argument) const {
    T value{};
    if (!nb::try_cast(argument, value)) {
      Checker(def_.label).fail_dtype(parameter.name, " must not be ", nb::repr(argument).c_str());
    }
    return value;
  }

  template <class T>
  [[nodiscard]] std::vector<T> list_of(const Parameter& parameter, nb::handle argument) const {
    auto values = converted<std::vector<T>>(parameter, argument);
    if (parameter.count != 0 && std::ssize(values) != parameter.count) {
      Checker(def_.label)
          .fail(parameter.name, " must hold ", parameter.count, " values, got ", values.size());
    }
    return values;
  }

  [[nodiscard]] Value value_of(const Parameter& parameter, nb::handle argument) const {
    switch (parameter.kind) {
      case Parameter::Kind::kTensor:
        return borrow_(parameter.name, argument);
      case Parameter::Kind::kFlag:
        return std::int64_t{converted<bool>(parameter, argument) ? 1 : 0};
      case Parameter::Kind::kFlags: {
        const std::vector<bool> flags = list_of<bool>(parameter, argument);
        return Integers(flags.begin(), flags.end());
      }
      case Parameter::Kind::kInteger:
        return converted<std::int64_t>(parameter, argument);
      case Parameter::Kind::kIntegers:
        return list_of<std::int64_t>(parameter, argument);
      case Parameter::Kind::kReal:
        return converted<double>(parameter, argument);
      case Parameter::Kind::kReals:
        return list_of<double>(parameter, argument);
    }
    return {};
  }

  MutableTensorView result_at(std::size_t index, const Dims& /*shape*/) override {
    return results_.at(index);
  }

  void set_result_at(std::size_t index, const Tensor& tensor) override {
    made_.resize(def_.results.size());
    made_[index] = tensor;
  }

  const OpDef& def_;
  const Borrower& borrow_;
  std::size_t read_ = 0;
  std::vector<MutableTensorView> results_;
  std::vector<std::optional<Tensor>> made_;
};

nb::object run_op(const OpDef& def, const nb::tuple& arguments, const nb::args& results) {
  const Borrower borrow(def.label);
  PythonFrame frame(def, borrow);
  frame.read_arguments(arguments);
  frame.read_results(results);
  const bool deterministic =
      def.may_use_atomics &&
      nb::cast<bool>(nb::module_::import_("torch").attr("are_deterministic_algorithms_enabled")());
  borrow.run([&](Context context) {
    if (def.may_use_atomics) context.deterministic = deterministic;
    def.run(context, frame);
  });
  return def.sizes_depend_on_data ? frame.made_results() : nb::none();
}

/// The names of the parameters that pass a test.
template <class Test>
std::vector<std::string_view> names_of(const OpDef& def, const Test& test) {
  std::vector<std::string_view> names;
  for (const Parameter& parameter : def.parameters) {
    if (test(parameter)) names.push_back(parameter.name);
  }
  return names;
}

}  // namespace

void bind_op_defs(nb::module_& module) {
  nb::class_<OpDef>(module, "OpDef")
      .def_ro("sizes_depend_on_data", &OpDef::sizes_depend_on_data)
      .def_prop_ro("schema", &OpDef::torch_schema)
      .def_prop_ro("host_tables",
                   [](const OpDef& def) {
                     return names_of(
                         def, [](const Parameter& parameter) { return parameter.is_on_host; });
                   })
      .def_prop_ro("sizes",
                   [](const OpDef& def) {
                     return names_of(def, [](const Parameter& parameter) {
                       return parameter.kind == Parameter::Kind::kInteger && parameter.is_symbolic;
                     });
                   })
      .def_prop_ro("node", [](const OpDef& def) { return def.node != nullptr ? def.node : ""; })
      .def_prop_ro("node_inputs",
                   [](const OpDef& def) {
                     std::vector<std::string_view> names;
                     for (const std::size_t index : def.node_inputs())
                       names.push_back(def.parameters[index].name);
                     return names;
                   })
      .def_prop_ro("num_results", [](const OpDef& def) { return def.results.size(); });
  module.def(
      "op_def",
      [](std::string_view name) {
        for (const OpDef& def : all_calls()) {
          if (def.name == name) return &def;
        }
        throw nb::key_error(std::string(name).c_str());
      },
      nb::rv_policy::reference);
  module.def("run", run_op);
}

}  // namespace gatherops::python
