#include "aegis/round_off.h"

#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "tensors.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

TensorView view(nb::handle tensor) {
  // No guard need have been started.
  use_exchange_table(nb::cast<nb::capsule>(tensor.attr("__dlpack_c_exchange_api__")));
  return view_of(tensor).value_or(TensorView{});
}

void bind_round_off(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("round_off");
  nb::enum_<MatrixUnit>(module, "Unit")
      .value("CPU", MatrixUnit::kCpu)
      .value("HOPPER", MatrixUnit::kHopper);
  module.def("accumulate_as_hopper", [](nb::handle a, nb::handle b, nb::handle wide) {
    accumulate_as_hopper(view(a), view(b), view(wide));
  });
  module.def("widening_after", widening_after);
  module.def("scores",
             [](MatrixUnit unit, nb::handle a, nb::handle b, nb::handle wide, uint32_t draw) {
               return block_scores(unit, view(a), view(b), view(wide), draw);
             });
}

const Binding kBinding(bind_round_off);

}  // namespace
}  // namespace aegis::python
