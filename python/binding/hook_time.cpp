// Lets the Python adapters say which time is theirs.
#include "aegis/hook_time.h"

#include "bindings.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

using Owner = HookTime::Owner;

/// What it takes PyTorch's dispatcher to call Python, and Python to call PyTorch's kernel.
double crossing_seconds = 0;

Owner owner_of(bool hook) { return hook ? Owner::kHook : Owner::kProgram; }

/// A function whose time belongs to one owner. It lives as long as the process.
struct Timed {
  nb::object function;
  Owner owner;

  /// A plain slot, since this stands in the way of every hooked operator.
  static PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
    const Timed& timed = *nb::inst_ptr<Timed>(self);
    if (timed.owner == Owner::kHook) HookTime::add(crossing_seconds);
    const HookTime time(timed.owner);
    // The function may be replaced while it runs.
    const nb::object function = timed.function;
    return PyObject_Call(function.ptr(), args, kwargs);
  }
};

void bind_hook_time(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("hook_time");
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(Timed::call)}, {0, nullptr}};
  nb::class_<Timed>(module, "Timed", nb::type_slots(slots)).def_rw("function", &Timed::function);
  module.def("as_hook",
             [](nb::object function) { return Timed{std::move(function), Owner::kHook}; });
  module.def("as_program",
             [](nb::object function) { return Timed{std::move(function), Owner::kProgram}; });
  module.def("hand_over",
             [](bool hook) { return HookTime::hand_to(owner_of(hook)) == Owner::kHook; });
  module.def("set_crossing", [](double seconds) { crossing_seconds = seconds; });
}

const Binding kBinding(bind_hook_time);

}  // namespace
}  // namespace aegis::python
