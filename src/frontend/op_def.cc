#include "frontend/op_def.h"

#include <algorithm>
#include <stdexcept>

#include "core/text.h"
#include "frontend/checker.h"

namespace gatherops {
namespace {

std::string torch_type(const Parameter& parameter, char alias) {
  std::string integer = parameter.is_symbolic ? "SymInt" : "int";
  switch (parameter.kind) {
    case Parameter::Kind::kTensor:
      return parameter.is_written ? std::string("Tensor(") + alias + "!)" : "Tensor";
    case Parameter::Kind::kFlag:
      return "bool";
    case Parameter::Kind::kFlags:
      return concat("bool[", parameter.count, "]");
    case Parameter::Kind::kInteger:
      return integer;
    case Parameter::Kind::kIntegers:
      return integer + "[]";
    case Parameter::Kind::kReal:
      return "float";
    case Parameter::Kind::kReals:
      return "float[]";
  }
  return {};
}

template <class Named>
std::size_t index_named(const std::vector<Named>& list, std::string_view name) {
  // Equal literals mostly share their address, which spares a decode step some thirty comparisons.
  auto found = std::ranges::find_if(list, [&](const Named& entry) {
    return entry.name.data() == name.data() && entry.name.size() == name.size();
  });
  if (found == list.end()) found = std::ranges::find(list, name, &Named::name);
  if (found == list.end()) throw std::logic_error(concat("an OpDef has nothing named ", name));
  return found - list.begin();
}

}  // namespace

Parameter Parameter::or_else(std::string_view value) const {
  Parameter changed = *this;
  changed.default_value = value;
  return changed;
}

Parameters operator+(Parameters first, const Parameters& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::string OpDef::torch_schema() const {
  std::string inputs;
  char alias = 'a';
  for (const Parameter& parameter : parameters) {
    inputs += concat(inputs.empty() ? "" : ", ", torch_type(parameter, alias),
                     parameter.is_optional ? "? " : " ", parameter.name,
                     parameter.default_value.empty() ? "" : "=", parameter.default_value);
    if (parameter.is_written) ++alias;
  }
  std::string outputs;
  for (std::size_t i = 0; i < results.size(); ++i) outputs += i == 0 ? "Tensor" : ", Tensor";
  return concat(name, "(", inputs, ") -> ", results.size() == 1 ? outputs : "(" + outputs + ")");
}

std::vector<std::size_t> OpDef::node_inputs() const {
  std::vector<std::size_t> inputs;
  for (const bool optional : {false, true}) {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].is_node_input() && parameters[i].is_optional == optional)
        inputs.push_back(i);
    }
  }
  return inputs;
}

const Frame::Value& Frame::find(std::string_view name) const {
  return values_.at(index_named(def_.parameters, name));
}

std::int64_t Frame::size(std::string_view name) const {
  const auto number = get<std::int64_t>(name);
  if (number < 0) Checker(def_.label).fail(name, " must be at least 0, got ", number);
  return number;
}

std::size_t Frame::index_of_result(std::string_view name) const {
  return index_named(def_.results, name);
}

void Frame::fail_absent(std::string_view name) const {
  Checker(def_.label).fail(name, " must be given");
}

}  // namespace gatherops
