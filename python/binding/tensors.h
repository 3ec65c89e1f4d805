// Tensors across the boundary, through DLPack's exchange table: no header or library of PyTorch.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <memory>
#include <optional>

#include "aegis/tensor.h"

namespace aegis::python {

/// Takes `torch.Tensor.__dlpack_c_exchange_api__`. The rest may be called only afterwards.
void use_exchange_table(const nanobind::capsule& table);

/// A tensor of any type, without ownership. Empty if it has no strided memory.
std::optional<DLTensor> describe(nanobind::handle tensor);

/// Empty for a type, device or rank that the library has no name for.
std::optional<TensorView> view_of(nanobind::handle tensor);
std::optional<TensorView> view_of(const DLTensor& source);

/// A tensor on the view's memory, which it does not own. `type` overrides the view's.
nanobind::object tensor_on(const TensorView& view, std::optional<DLDataType> type = {});

/// From PyTorch's allocator, and its current stream. These two need no GIL.
std::shared_ptr<void> allocate(Device device, size_t bytes);
Stream current_stream(Device device);

}  // namespace aegis::python
