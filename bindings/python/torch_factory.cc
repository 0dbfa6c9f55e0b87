#include "torch_factory.h"

#include <memory>
#include <string>

#include "tensors.h"

namespace gatherops::python {

Tensor TorchFactory::empty(DType dtype, const Dims& shape, Device device) {
  const nb::gil_scoped_acquire locked;
  const nb::module_ torch = nb::module_::import_("torch");
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  const std::string where =
      device.type == DeviceType::kCpu ? "cpu" : "cuda:" + std::to_string(device.index);
  const std::string_view name = name_of(dtype);
  nb::object tensor =
      torch.attr("empty")(sizes, nb::arg("dtype") = torch.attr(nb::str(name.data(), name.size())),
                          nb::arg("device") = where.c_str());
  const MutableTensorView view = Borrower("gatherops")("a result", tensor);
  return {view, std::shared_ptr<void>(tensor.release().ptr(), [](PyObject* object) {
            const nb::gil_scoped_acquire relocked;
            Py_DECREF(object);
          })};
}

nb::object TorchFactory::object_of(const Tensor& tensor) {
  return nb::borrow(static_cast<PyObject*>(tensor.owner().get()));
}

}  // namespace gatherops::python
