#pragma once

// One description of a call. The Python binding, the torch schema and the ONNX Runtime node follow
// from it. Stored programs and graphs depend on it, so only ever add parameters that have defaults.

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "gatherops/context.h"
#include "gatherops/tensor.h"

namespace gatherops {

struct Parameter {
  enum class Kind : std::uint8_t { kTensor, kFlag, kFlags, kInteger, kIntegers, kReal, kReals };

  std::string_view name;
  Kind kind;
  int count = 0;  ///< The length of a list, where that is fixed.
  bool is_optional = false;
  bool is_written = false;
  bool is_symbolic = false;  ///< A size, which may differ between runs of one graph.
  bool is_on_host = false;   ///< A small table, which may stay on the CPU beside a GPU's tensors.
  bool is_coordinates = false;       ///< Int32 or int64, which picks the type of an ONNX node.
  std::string_view default_value{};  ///< As a torch schema writes it.

  [[nodiscard]] Parameter optional() const { return with(&Parameter::is_optional); }
  [[nodiscard]] Parameter written() const { return with(&Parameter::is_written); }
  [[nodiscard]] Parameter symbolic() const { return with(&Parameter::is_symbolic); }
  [[nodiscard]] Parameter on_host() const { return with(&Parameter::is_on_host); }
  [[nodiscard]] Parameter coordinates() const { return with(&Parameter::is_coordinates); }
  [[nodiscard]] Parameter or_else(std::string_view value) const;

  /// In an ONNX node, flags and integers are attributes. A real attribute would have only 32 bits,
  /// and none could hold a size that differs between runs.
  [[nodiscard]] bool is_node_input() const {
    return kind == Kind::kTensor || kind == Kind::kReal || kind == Kind::kReals ||
           (kind == Kind::kInteger && is_symbolic);
  }

 private:
  [[nodiscard]] Parameter with(bool Parameter::* property) const {
    Parameter changed = *this;
    changed.*property = true;
    return changed;
  }
};

namespace param {
inline Parameter tensor(std::string_view name) { return {name, Parameter::Kind::kTensor}; }
inline Parameter flag(std::string_view name) { return {name, Parameter::Kind::kFlag}; }
inline Parameter integer(std::string_view name) { return {name, Parameter::Kind::kInteger}; }
inline Parameter integers(std::string_view name) { return {name, Parameter::Kind::kIntegers}; }
inline Parameter real(std::string_view name) { return {name, Parameter::Kind::kReal}; }
inline Parameter flags(std::string_view name, int count) {
  return {name, Parameter::Kind::kFlags, count};
}
inline Parameter reals(std::string_view name, int count) {
  return {name, Parameter::Kind::kReals, count};
}
}  // namespace param

using Parameters = std::vector<Parameter>;

/// One list after the other.
Parameters operator+(Parameters first, const Parameters& second);

struct Result {
  std::string_view name;
  std::optional<DType> dtype{};  ///< By default, that of the first argument.
  bool is_widened = false;       ///< To float32, if that argument has 16 bits.
  bool is_coordinates = false;   ///< It has the dtype of the argument that is marked so.
};

class Frame;

struct OpDef {
  std::string_view name;  ///< The torch op's.
  Parameters parameters;
  std::vector<Result> results;
  void (*run)(const Context& context, Frame& frame);
  const char* node = nullptr;  ///< The ONNX operator's name, if there is one.
  bool sizes_depend_on_data = false;
  bool may_use_atomics = false;   ///< Unless Context::deterministic is set.
  std::string_view label = name;  ///< What its errors start with.

  [[nodiscard]] std::string torch_schema() const;

  /// The places of an ONNX node's inputs among the parameters: the required ones, then the others.
  [[nodiscard]] std::vector<std::size_t> node_inputs() const;
};

/// One call's arguments and results, by name. A binding fills it, and supplies the results' memory.
class Frame {
 public:
  using Integers = std::vector<std::int64_t>;
  using Reals = std::vector<double>;
  /// A flag is an integer here.
  using Value =
      std::variant<std::monostate, MutableTensorView, std::int64_t, double, Integers, Reals>;
  static constexpr std::size_t kMaxParameters = 16;

  explicit Frame(const OpDef& def) : def_(def) {}
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;

  void set(std::size_t index, Value value) { values_.at(index) = std::move(value); }

  /// Throws an Error if the argument is absent.
  template <class T>
  [[nodiscard]] const T& get(std::string_view name) const {
    const T* const value = std::get_if<T>(&find(name));
    if (value == nullptr) fail_absent(name);
    return *value;
  }

  template <class T>
  [[nodiscard]] std::optional<T> optional(std::string_view name) const {
    const T* const value = std::get_if<T>(&find(name));
    return value != nullptr ? std::optional(*value) : std::nullopt;
  }

  [[nodiscard]] const MutableTensorView& tensor(std::string_view name) const {
    return get<MutableTensorView>(name);
  }
  [[nodiscard]] std::optional<MutableTensorView> optional_tensor(std::string_view name) const {
    return optional<MutableTensorView>(name);
  }
  [[nodiscard]] bool flag(std::string_view name) const {
    return optional<std::int64_t>(name).value_or(0) != 0;
  }

  /// An integer that goes into a result's shape. Throws an Error if it is negative.
  [[nodiscard]] std::int64_t size(std::string_view name) const;

  /// Where to write a result whose shape follows from the arguments' shapes.
  [[nodiscard]] MutableTensorView result(std::string_view name, const Dims& shape) {
    return result_at(index_of_result(name), shape);
  }

  /// Hands over a result that the call has made with the context's factory.
  void set_result(std::string_view name, const Tensor& tensor) {
    set_result_at(index_of_result(name), tensor);
  }

 protected:
  ~Frame() = default;

 private:
  virtual MutableTensorView result_at(std::size_t index, const Dims& shape) = 0;
  virtual void set_result_at(std::size_t index, const Tensor& tensor) = 0;

  [[nodiscard]] const Value& find(std::string_view name) const;
  [[nodiscard]] std::size_t index_of_result(std::string_view name) const;
  [[noreturn]] void fail_absent(std::string_view name) const;

  const OpDef& def_;
  std::array<Value, kMaxParameters> values_;
};

/// The size of an axis, for a result's shape. It is 0 for a tensor that lacks the axis, which the
/// front end then refuses.
inline std::int64_t size_at(const TensorView& view, int axis) {
  if (axis < 0) axis += view.rank();
  return axis >= 0 && axis < view.rank() ? view.shape()[axis] : 0;
}

}  // namespace gatherops
