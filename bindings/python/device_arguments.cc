// Lets `run` translate the device that a program passes to one of torch's built-in functions.
//
// A Python wrapper would be another object, and torch's compilers and modes know these functions by
// identity. A torch function mode would slow every operation. So we swap the C function inside.

#include <array>
#include <cstddef>
#include <utility>

#include "bindings.h"

namespace gatherops::python {
namespace {

constexpr std::size_t kMaxFunctions = 64;

/// The objects are never released, as torch may call the function until the process ends.
struct Translated {
  PyMethodDef definition;
  PyCFunctionWithKeywords original;
  nb::handle translate;
  nb::handle cpu;
  nb::handle keyword;
  bool device_comes_first;
};

std::array<Translated, kMaxFunctions> translated_functions;

bool is_another_device(PyObject* value, nb::handle cpu) {
  if (value == nullptr) return false;
  if (Py_TYPE(value) == Py_TYPE(cpu.ptr())) return cpu.not_equal(nb::handle(value));
  if (PyUnicode_Check(value)) return PyUnicode_CompareWithASCIIString(value, "cpu") != 0;
  return PyLong_CheckExact(value);
}

template <std::size_t kIndex>
PyObject* call_translated(PyObject* self, PyObject* arguments, PyObject* keywords) {
  const Translated& function = translated_functions[kIndex];
  try {
    nb::object new_arguments = nb::borrow(arguments);
    nb::object new_keywords = nb::borrow(keywords);
    PyObject* named = keywords ? PyDict_GetItem(keywords, function.keyword.ptr()) : nullptr;
    if (is_another_device(named, function.cpu)) {
      new_keywords = new_keywords.attr("copy")();
      new_keywords[function.keyword] = function.translate(nb::handle(named));
    } else if (function.device_comes_first && PyTuple_GET_SIZE(arguments) > 0 &&
               is_another_device(PyTuple_GET_ITEM(arguments, 0), function.cpu)) {
      nb::list changed(new_arguments);
      changed[0] = function.translate(changed[0]);
      new_arguments = nb::tuple(changed);
    }
    return function.original(self, new_arguments.ptr(), new_keywords.ptr());
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

/// Torch's functions have no `self` to tell them apart, so each needs a C function of its own.
template <std::size_t... kIndices>
constexpr auto entry_points(std::index_sequence<kIndices...> /*indices*/) {
  return std::array<PyCFunctionWithKeywords, kMaxFunctions>{call_translated<kIndices>...};
}

PyMethodDef*& definition_of(nb::handle function) {
  if (Py_TYPE(function.ptr()) == &PyMethodDescr_Type) {
    return reinterpret_cast<PyMethodDescrObject*>(function.ptr())->d_method;
  }
  if (PyCFunction_Check(function.ptr())) {
    return reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml;
  }
  throw nb::type_error("translate_devices: the function must be built in");
}

template <typename To, typename From>
To as_function(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

void translate_devices(nb::handle function, nb::callable translate, nb::object cpu,
                       bool device_comes_first) {
  static std::size_t count = 0;
  PyMethodDef*& definition = definition_of(function);
  if ((definition->ml_flags & ~METH_STATIC) != (METH_VARARGS | METH_KEYWORDS)) {
    throw nb::type_error("translate_devices: the function must take a tuple and a dictionary");
  }
  if (count == kMaxFunctions) throw nb::value_error("translate_devices: there is no more room");
  Translated& entry = translated_functions[count];
  entry = {*definition,
           as_function<PyCFunctionWithKeywords>(definition->ml_meth),
           translate.release(),
           cpu.release(),
           nb::str("device").release(),
           device_comes_first};
  entry.definition.ml_meth =
      as_function<PyCFunction>(entry_points(std::make_index_sequence<kMaxFunctions>())[count++]);
  definition = &entry.definition;
}

}  // namespace

void bind_device_arguments(nb::module_& module) {
  module.def("translate_devices", translate_devices, nb::arg("function"), nb::arg("translate"),
             nb::arg("cpu"), nb::arg("device_comes_first"));
}

}  // namespace gatherops::python
