#include "aegis/guard.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "callbacks.h"
#include "tensors.h"
#include "torch_calls.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

class TorchHost final : public Host {
 public:
  /// `read_mode(on_gpu)` returns the members of `Mode`, and lives as long as its module.
  explicit TorchHost(nb::handle read_mode) : read_mode_(read_mode) {}

  std::shared_ptr<void> allocate(Device device, size_t bytes) override {
    return python::allocate(device, bytes);
  }
  Stream stream(Device device) override { return current_stream(device); }

  Mode mode(Device device) override { return call_read_mode(read_mode_, device); }

 private:
  nb::handle read_mode_;
};

template <void (Guard::*kMethod)()>
void without_gil(Guard& guard) {
  call_library([&] { (guard.*kMethod)(); });
}

void bind_guard(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def("__init__",
           [](Options* self, std::filesystem::path out, std::string_view budget,
              std::string_view on_sdc, std::string inject) {
             Options options;
             options.out = std::move(out);
             options.budget = parse_budget(budget);
             options.on_sdc = parse_on_sdc(on_sdc);
             options.inject = std::move(inject);
             validate(options);
             new (self) Options(std::move(options));
           })
      .def_prop_rw(
          "on_finding",
          [](const Options& options) { return nb::bytes(options.on_finding.c_str()); },
          [](Options& options, const nb::bytes& command) { options.on_finding = command.c_str(); })
      .def_rw("gate", &Options::gate)
      .def_rw("rank", &Options::rank)
      .def_rw("attempt", &Options::attempt)
      .def_rw("software", &Options::software);

  nb::class_<Guard>(module, "Guard")
      .def("__init__",
           [](Guard* self, const Options& options, nb::handle read_mode) {
             new (self) Guard(options, std::make_shared<TorchHost>(read_mode));
           })
      .def("layer", [](Guard& guard,
                       const nb::bytes& name) { return guard.layer({name.c_str(), name.size()}); })
      .def("step", without_gil<&Guard::step>)
      .def("bubble", without_gil<&Guard::bubble>)
      .def("verify", without_gil<&Guard::verify>)
      .def("close", without_gil<&Guard::close>)
      .def("report", &Guard::report)
      .def("abandon", [](nb::handle self) { self.inc_ref(); })
      .def_prop_ro("steps", &Guard::steps)
      .def_prop_ro("must_stop", &Guard::must_stop);
}

const Binding kBinding(bind_guard);

}  // namespace
}  // namespace aegis::python
