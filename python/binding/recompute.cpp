#include "aegis/recompute.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "callbacks.h"
#include "tensors.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

/// `room` is the number of bytes from the first element to the end of the storage, which sharding
/// frameworks shrink under a live tensor.
std::optional<RawTensor> read_tensor(nb::handle tensor, int64_t room) {
  const std::optional<DLTensor> source = describe(tensor);
  if (!source || source->ndim > RawTensor::kMaxRank) return std::nullopt;
  const int bits = source->dtype.bits * source->dtype.lanes;
  const bool on_cpu = source->device.device_type == kDLCPU;
  if (bits % 8 != 0 || (!on_cpu && source->device.device_type != kDLCUDA)) return std::nullopt;
  RawTensor raw;
  if (const auto view = view_of(tensor)) raw = *view;
  raw.data = static_cast<std::byte*>(source->data) + source->byte_offset;
  if (!on_cpu) raw.device = {DeviceKind::kCuda, static_cast<int16_t>(source->device.device_id)};
  raw.element_bytes = bits / 8;
  raw.rank = source->ndim;
  std::copy_n(source->shape, raw.rank, raw.shape);
  std::copy_n(source->strides, raw.rank, raw.strides);
  int64_t last = 0;
  for (int dim = 0; dim < raw.rank; ++dim) {
    if (raw.shape[dim] == 0) return raw;
    last += (raw.shape[dim] - 1) * raw.strides[dim];
  }
  if (source->data == nullptr || (last + 1) * raw.element_bytes > room) return std::nullopt;
  return raw;
}

/// A method as a function that runs without the GIL.
template <typename... Arguments>
auto released(void (Recording::*method)(Arguments...)) {
  return [method](Recording& self, Arguments... arguments) {
    call_library([&] { (self.*method)(arguments...); });
  };
}

template <typename Start>
std::optional<Recording> started(const Start& start) {
  Recording recording;
  call_library([&] { recording = start(); });
  return recording ? std::optional(std::move(recording)) : std::nullopt;
}

void bind_recompute(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("recompute");
  const nb::class_<RawTensor> view(module, "View");
  module.def("view", read_tensor);
  module.def("inside_library", Inside::now);
  module.def("fingerprint", [](const RawTensor& tensor) {
    uint64_t value = 0;
    call_library([&] { value = fingerprint(tensor, current_stream(tensor.device)); });
    return value;
  });
  nb::enum_<Influence>(module, "Influence")
      .value("RANDOM", Influence::kRandom)
      .value("SHARED", Influence::kShared)
      .value("STATE", Influence::kState)
      .value("SETTING", Influence::kSetting)
      .value("OPAQUE", Influence::kOpaque);

  nb::class_<Recording>(module, "Recording")
      .def_prop_ro("thorough", &Recording::thorough)
      .def_prop_ro("wants_operators", &Recording::wants_operators)
      .def("repeat", [](const Recording& self) { return started([&] { return self.repeat(); }); })
      .def("input", released(&Recording::input))
      .def("activation", released(&Recording::activation))
      .def("state", released(&Recording::state))
      .def("finish", released(&Recording::finish))
      .def("advance", &Recording::advance)
      .def("influence",
           [](Recording& self, Influence kind, std::string_view name, int64_t value) {
             call_library([&] { self.influence(kind, name, value); });
           })
      .def("begin_operator",
           [](Recording& self, std::string_view name, bool repeatable, int64_t scalars,
              const std::vector<RawTensor>& operands) {
             const auto kind = repeatable ? OperatorKind::kRepeatable : OperatorKind::kUnordered;
             call_library([&] { self.begin_operator(name, kind, scalars, operands); });
           })
      .def("end_operator", [](Recording& self, const std::vector<RawTensor>& results) {
        call_library([&] { self.end_operator(results); });
      });

  nb::class_<RecomputeSensor>(module, "Sensor")
      .def(nb::init<Guard&>())
      .def("begin",
           [](RecomputeSensor& self, LayerId layer, const RawTensor& on, bool inputs_rebuilt) {
             return started([&] { return self.begin(layer, on.device, inputs_rebuilt); });
           })
      .def("unsegmented",
           [](RecomputeSensor& self, bool backward, const RawTensor& on) {
             const Pass pass = backward ? Pass::kBackward : Pass::kForward;
             return started([&] { return self.unsegmented(pass, on.device); });
           })
      .def("count_unchecked", &RecomputeSensor::count_unchecked);
}

const Binding kBinding(bind_recompute);

}  // namespace
}  // namespace aegis::python
