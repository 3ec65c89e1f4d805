// The attention sensor, for the hooks on PyTorch's attention operators.
#include "aegis/attention.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <set>

#include "aegis/bench.h"
#include "bindings.h"
#include "callbacks.h"
#include "tensors.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

/// In the order of `Tensors` in `aegis_sdc.pytorch.sensors.attention.calls`.
constexpr TensorView Attention::* kTensors[] = {
    &Attention::q,   &Attention::k,   &Attention::v,      &Attention::grad_out, &Attention::bias,
    &Attention::out, &Attention::lse, &Attention::grad_q, &Attention::grad_k,   &Attention::grad_v};

/// The text, for the life of the process. The GIL guards the set.
const char* kept(const std::string& op) {
  static auto* names = new std::set<std::string>;
  return names->insert(op).first->c_str();
}

/// Null unless the tensor is a contiguous int32 vector of that length, on that device.
const int32_t* offsets_of(nb::handle tensor, int64_t length, Device device) {
  const auto found = describe(tensor);
  const bool on_cpu = device.kind == DeviceKind::kCpu;
  if (!found || found->dtype.code != kDLInt || found->dtype.bits != 32 || found->ndim != 1 ||
      found->shape[0] != length || found->strides[0] != 1 ||
      found->device.device_type != (on_cpu ? kDLCPU : kDLCUDA) ||
      (!on_cpu && found->device.device_id != device.index)) {
    return nullptr;
  }
  return reinterpret_cast<const int32_t*>(static_cast<std::byte*>(found->data) +
                                          found->byte_offset);
}

/// `tensors` holds those of `kTensors`, and then the offsets of queries and of keys.
std::optional<Attention> read_call(const nb::tuple& tensors, const AttentionRule& rule) {
  Attention call;
  call.rule = rule;
  size_t index = 0;
  for (const auto member : kTensors) {
    const nb::handle tensor = tensors[index++];
    if (tensor.is_none()) continue;
    const auto view = view_of(tensor);
    if (!view) return std::nullopt;
    call.*member = *view;
  }
  if (tensors[index].is_none()) return call;
  const auto length = static_cast<int64_t>(nb::len(nb::handle(tensors[index])));
  call.packing = {offsets_of(tensors[index], length, call.q.device),
                  offsets_of(tensors[index + 1], length, call.q.device), length - 1};
  if (call.packing.query_starts == nullptr) return std::nullopt;
  return call;
}

/// The reverse. Offsets come as fp32 tensors, to be viewed as int32.
nb::list tensors_of(const Attention& call) {
  nb::list tensors;
  for (const auto member : kTensors)
    tensors.append((call.*member).data != nullptr ? tensor_on(call.*member) : nb::none());
  for (const int32_t* starts : {call.packing.query_starts, call.packing.key_starts}) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): kernels only read them.
    const TensorView view = TensorView::dense(const_cast<int32_t*>(starts), DType::kFloat32,
                                              {call.packing.sequences + 1}, call.q.device);
    tensors.append(starts != nullptr ? tensor_on(view) : nb::none());
  }
  return tensors;
}

class AttentionHook {
 public:
  /// `replay` is a function of a module, and lives as long as that.
  AttentionHook(Guard& guard, nb::handle replay)
      : sensor_(guard, [replay](const Attention& call) {
          call_python([&] { replay(call.op, tensors_of(call), AttentionRule(call.rule)); });
        }) {}

  void after_forward(const std::string& op, nb::handle out) {
    const char* name = kept(op);
    if (const auto view = view_of(out)) call_library([&] { sensor_.after_forward(name, *view); });
  }

  void after_backward(const std::string& op, const nb::tuple& tensors, const AttentionRule& rule,
                      bool own_forward, LayerId layer) {
    auto call = read_call(tensors, rule);
    if (!call) return count_unchecked("unsupported type or form");
    call->op = kept(op);
    call->own_forward = own_forward;
    call_library([&] { sensor_.after_backward(*call, {layer, Pass::kBackward}); });
  }

  bool rests(nb::handle tensor, bool backward) {
    const auto view = view_of(tensor);
    return view && sensor_.rests(view->device, backward ? Pass::kBackward : Pass::kForward);
  }

  void count_unchecked(std::string_view reason) {
    call_library([&] { sensor_.count_unchecked(reason); });
  }

 private:
  AttentionSensor sensor_;
};

void bind_attention(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("attention");
  nb::class_<AttentionRule>(module, "Rule")
      .def(nb::init<>())
      .def_rw("scale", &AttentionRule::scale)
      .def_rw("softcap", &AttentionRule::softcap)
      .def_rw("left", &AttentionRule::left)
      .def_rw("right", &AttentionRule::right)
      .def_rw("align_ends", &AttentionRule::align_ends)
      .def_rw("dropout", &AttentionRule::dropout)
      .def_rw("lse_gradient", &AttentionRule::lse_gradient)
      .def_rw("opaque", &AttentionRule::opaque);
  nb::class_<AttentionHook>(module, "Hook")
      .def(nb::init<Guard&, nb::handle>())
      .def("after_forward", &AttentionHook::after_forward)
      .def("after_backward", &AttentionHook::after_backward)
      .def("rests", &AttentionHook::rests)
      .def("count_unchecked", &AttentionHook::count_unchecked);
  module.def("lend_kernel", [](Bench& bench, const nb::object& kernel) {
    bench.attention = [kernel](const Attention& call) {
      call_python([&] { kernel(call.op, tensors_of(call), AttentionRule(call.rule)); });
    };
  });
  module.def("inside", &Inside::now);
  module.def("run_inside", [](nb::handle kernel, nb::handle keyset, const nb::tuple& args,
                              const nb::dict& kwargs) {
    const Inside inside;
    return kernel(keyset, *args, **kwargs);
  });
  module.def("residuals", [](const nb::tuple& tensors, const AttentionRule& rule) {
    return attention_residuals(read_call(tensors, rule).value_or(Attention{}));
  });
}

const Binding kBinding(bind_attention);

}  // namespace
}  // namespace aegis::python
