#include "tensors.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace nb = nanobind;

namespace aegis::python {
namespace {

const DLPackExchangeAPI* exchange = nullptr;

/// In the order of `DType`.
constexpr DLDataType kTypes[] = {
    {kDLBfloat, 16, 1}, {kDLFloat, 16, 1}, {kDLFloat, 32, 1}, {kDLFloat, 64, 1}};

DLDevice to_dlpack(Device device) {
  return {device.kind == DeviceKind::kCpu ? kDLCPU : kDLCUDA, device.index};
}

}  // namespace

void use_exchange_table(const nb::capsule& table) {
  const auto* given = static_cast<const DLPackExchangeAPI*>(table.data());
  if (given->header.version.major != DLPACK_MAJOR_VERSION) {
    throw std::runtime_error("this PyTorch has a DLPack version that aegis-sdc does not know");
  }
  exchange = given;
}

std::optional<DLTensor> describe(nb::handle tensor) {
  DLTensor description{};
  if (exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &description) == 0)
    return description;
  PyErr_Clear();
  return std::nullopt;
}

std::optional<TensorView> view_of(nb::handle tensor) {
  const std::optional<DLTensor> description = describe(tensor);
  return description ? view_of(*description) : std::nullopt;
}

std::optional<TensorView> view_of(const DLTensor& source) {
  const auto* type = std::ranges::find_if(kTypes, [&](DLDataType known) {
    return known.code == source.dtype.code && known.bits == source.dtype.bits;
  });
  const bool on_cpu = source.device.device_type == kDLCPU;
  if (type == std::end(kTypes) || source.ndim > TensorView::kMaxRank ||
      (!on_cpu && source.device.device_type != kDLCUDA)) {
    return std::nullopt;
  }
  TensorView view{
      static_cast<std::byte*>(source.data) + source.byte_offset, static_cast<DType>(type - kTypes),
      on_cpu ? Device{} : Device{DeviceKind::kCuda, static_cast<int16_t>(source.device.device_id)},
      source.ndim};
  std::copy_n(source.shape, source.ndim, view.shape);
  std::copy_n(source.strides, source.ndim, view.strides);
  return view;
}

nb::object tensor_on(const TensorView& view, std::optional<DLDataType> type) {
  struct Loan {
    DLManagedTensorVersioned managed{};
    TensorView view;
  };
  auto* loan = new Loan{{}, view};
  loan->managed.version = {DLPACK_MAJOR_VERSION, 0};
  loan->managed.manager_ctx = loan;
  loan->managed.deleter = [](DLManagedTensorVersioned* self) {
    delete static_cast<Loan*>(self->manager_ctx);
  };
  loan->managed.dl_tensor = {view.data,
                             to_dlpack(view.device),
                             view.rank,
                             type.value_or(kTypes[static_cast<int>(view.dtype)]),
                             loan->view.shape,
                             loan->view.strides,
                             0};
  void* tensor = nullptr;
  if (exchange->managed_tensor_to_py_object_no_sync(&loan->managed, &tensor) != 0)
    throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(tensor));
}

std::shared_ptr<void> allocate(Device device, size_t bytes) {
  auto length = static_cast<int64_t>(std::max<size_t>(bytes, 1));
  DLTensor prototype{nullptr, to_dlpack(device), 1, {kDLUInt, 8, 1}, &length, nullptr, 0};
  DLManagedTensorVersioned* managed = nullptr;
  std::string failure;
  const auto on_error = [](void* context, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(context) = message;
  };
  if (exchange->managed_tensor_allocator(&prototype, &managed, &failure, on_error) != 0)
    throw std::runtime_error(failure);
  std::shared_ptr<void> memory(managed->dl_tensor.data,
                               [managed](void* /*data*/) { managed->deleter(managed); });
  if (memory == nullptr) throw std::runtime_error("PyTorch allocated a tensor without memory");
  return memory;
}

Stream current_stream(Device device) {
  Stream stream = nullptr;
  if (device.kind == DeviceKind::kCuda &&
      exchange->current_work_stream(kDLCUDA, device.index, &stream) != 0) {
    const nb::gil_scoped_acquire gil;
    throw std::runtime_error(nb::python_error().what());
  }
  return stream;
}

}  // namespace aegis::python
