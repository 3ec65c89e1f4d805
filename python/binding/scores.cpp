// The fused attention kernels, for the operators in `aegis_sdc.pytorch.sensors.scores`.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>

#include "aegis/fused_attention.h"
#include "bindings.h"
#include "callbacks.h"
#include "tensors.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

/// In the order in which Python passes them. A forward pass has only the first five.
constexpr TensorView Attention::* kFusedTensors[] = {
    &Attention::q,      &Attention::k,      &Attention::v,
    &Attention::out,    &Attention::lse,    &Attention::grad_out,
    &Attention::grad_q, &Attention::grad_k, &Attention::grad_v};

struct Receipt {
  FusedAttention::Receipt record;
};

class MemoryHost final : public Host {
 public:
  std::shared_ptr<void> allocate(Device device, size_t bytes) override {
    return python::allocate(device, bytes);
  }
  Stream stream(Device device) override { return current_stream(device); }
};

const int32_t* offsets_of(nb::handle tensor) {
  const auto found = describe(tensor);
  if (!found) throw std::invalid_argument("fused attention cannot read these offsets");
  return reinterpret_cast<const int32_t*>(static_cast<std::byte*>(found->data) +
                                          found->byte_offset);
}

/// `starts` is empty, or has two equally long, contiguous int32 vectors on the tensors' device.
void make_call(Attention* self, const nb::tuple& tensors, double scale, bool causal,
               const nb::tuple& starts) {
  Attention call;
  for (size_t index = 0; index < std::min(tensors.size(), std::size(kFusedTensors)); ++index) {
    const auto view = view_of(tensors[index]);
    if (!view) throw std::invalid_argument("fused attention cannot read this kind of tensor");
    call.*kFusedTensors[index] = *view;
  }
  call.rule.scale = scale;
  call.rule.right = causal ? 0 : -1;
  if (starts.size() == 2) {
    call.packing = {offsets_of(starts[0]), offsets_of(starts[1]),
                    static_cast<int64_t>(nb::len(nb::handle(starts[0]))) - 1};
  }
  new (self) Attention(call);
}

template <typename Work>
auto result_of(const Work& work) {
  decltype(work()) result{};
  call_library([&] { result = work(); });
  return result;
}

FusedAttention::Receipt record_of(const Receipt* receipt) {
  return receipt != nullptr ? receipt->record : nullptr;
}

void bind_scores(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("scores");
  const nb::class_<Receipt> receipt_type(module, "Receipt");
  nb::class_<Attention>(module, "Call")
      .def("__init__", make_call)
      .def_rw("same_memory", &Attention::own_forward);
  nb::class_<FusedResiduals>(module, "Residuals")
      .def_ro("blocks", &FusedResiduals::blocks)
      .def_ro("mismatches", &FusedResiduals::mismatches)
      .def_ro("identities", &FusedResiduals::identities);
  nb::class_<FusedAttention>(module, "Kernels")
      .def("__init__",
           [](FusedAttention* self) { new (self) FusedAttention(std::make_shared<MemoryHost>()); })
      .def(nb::init<Guard&>())
      .def("runs_on",
           [](FusedAttention& self, nb::handle tensor) {
             const auto view = view_of(tensor);
             return view && result_of([&] { return self.runs_on(view->device); });
           })
      .def("infer", [](FusedAttention& self,
                       const Attention& call) { call_library([&] { self.infer(call); }); })
      .def("forward",
           [](FusedAttention& self, const Attention& call, LayerId layer, uint8_t pass) {
             return Receipt{
                 result_of([&] { return self.forward(call, {layer, static_cast<Pass>(pass)}); })};
           })
      .def(
          "backward",
          [](FusedAttention& self, const Attention& call, const Receipt* receipt,
             const Receipt* first) {
            call_library([&] { self.backward(call, record_of(receipt), record_of(first)); });
          },
          nb::arg(), nb::arg().none(), nb::arg().none())
      .def("count_fallback",
           [](FusedAttention& self, std::string_view reason) {
             call_library([&] { self.count_fallback(reason); });
           })
      .def("warn", &FusedAttention::warn)
      .def("measure", [](FusedAttention& self, const Attention& call) {
        return result_of([&] { return self.measure(call); });
      });
  module.def("can_address", [](nb::handle tensor) {
    const auto view = view_of(tensor);
    return view && FusedAttention::can_address(*view);
  });
}

const Binding kBinding(bind_scores);

}  // namespace
}  // namespace aegis::python
