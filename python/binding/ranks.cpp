#include "aegis/ranks.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "bindings.h"
#include "callbacks.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

void bind_ranks(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("ranks");

  nb::class_<Parameter>(module, "Parameter")
      .def(
          "__init__",
          [](Parameter* self, uint64_t key, LayerId name, GroupId group, const RawTensor& weight,
             const std::optional<RawTensor>& gradient, int64_t version, uint32_t settings,
             uint32_t family) {
            new (self) Parameter{key,     name,     group, weight, gradient.value_or(RawTensor{}),
                                 version, settings, family};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
          nb::arg());

  nb::class_<Traffic>(module, "Traffic")
      .def_ro("messages", &Traffic::messages)
      .def_ro("bytes", &Traffic::bytes)
      .def_ro("peers", &Traffic::peers);

  nb::class_<Ranks>(module, "Ranks")
      .def("__init__",
           [](Ranks* self, Guard& guard, double gate_seconds) {
             new (self) Ranks(guard, {gate_seconds, [] { _exit(kStopExitCode); }});
           })
      .def("join", &Ranks::join)
      .def("strangers", &Ranks::strangers)
      .def("introduce", &Ranks::introduce)
      .def("leave",
           [](Ranks& self, const std::string& why) { call_library([&] { self.leave(why); }); })
      .def("group",
           [](Ranks& self, const std::vector<int>& members) { return self.group(members); })
      .def("set_data_parallel", &Ranks::set_data_parallel)
      .def("turn",
           [](const Ranks& self) {
             const std::optional<Turn> turn = self.turn();
             return turn ? std::optional(std::pair(turn->first, turn->stride)) : std::nullopt;
           })
      .def("show",
           [](Ranks& self, const std::vector<Parameter>& parameters, bool early, int64_t total) {
             const Timing timing = early ? Timing::kBeforeUpdate : Timing::kAfterUpdate;
             call_library([&] { self.show(parameters, timing, total); });
           })
      .def("count_unchecked", &Ranks::count_unchecked)
      .def("drill",
           [](Ranks& self, const RawTensor& weight) { call_library([&] { self.drill(weight); }); })
      .def("pass_gate", [](Ranks& self) { call_library([&] { self.pass_gate(); }); })
      .def("meet_before_save",
           [](Ranks& self) { call_library([&] { self.pass_gate(Occasion::kSave); }); })
      .def("set_absent", &Ranks::set_absent)
      .def("warn", &Ranks::warn)
      .def("abandon", [](nb::handle self) { self.inc_ref(); })
      .def_prop_ro("drills_weights", &Ranks::drills_weights)
      .def_prop_ro("stop_unnoticed", &Ranks::stop_unnoticed)
      .def_prop_ro("traffic", &Ranks::traffic);
}

const Binding kBinding(bind_ranks);

}  // namespace
}  // namespace aegis::python
