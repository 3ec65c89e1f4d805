// `replay` and `preflight`.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "aegis/preflight.h"
#include "aegis/replay.h"
#include "bindings.h"
#include "callbacks.h"
#include "tensors.h"
#include "torch_calls.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

/// Works on the default stream, with memory of its own, so only the settings come from PyTorch.
class OfflineHost final : public Host {
 public:
  explicit OfflineHost(nb::object read_mode) : read_mode_(std::move(read_mode)) {}

  Mode mode(Device device) override { return call_read_mode(read_mode_, device); }

 private:
  nb::object read_mode_;
};

void use_kernel(Bench& bench, const nb::object& own_kernel, nb::object read_mode,
                const nb::object& use_fraction_bits) {
  bench.host = std::make_shared<OfflineHost>(std::move(read_mode));
  bench.matmul = [own_kernel](const Matmul& call) { call_own_matmul(own_kernel, call); };
  bench.use_fp32_fraction_bits = [use_fraction_bits](int bits) {
    call_python([&] { use_fraction_bits(bits); });
  };
}

template <typename Test>
std::string without_gil(const Test& test) {
  std::string report;
  call_library([&] { report = test(); });
  return report;
}

void bind_offline(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("offline");
  nb::class_<Bench>(module, "Bench")
      .def(
          "__init__",
          [](Bench* self, std::optional<int16_t> gpu, std::string inject,
             const nb::object& progress) {
            Bench bench;
            if (gpu) bench.device = {DeviceKind::kCuda, *gpu};
            bench.inject = std::move(inject);
            bench.progress = [progress](std::string_view test, double share) {
              return call_python([&] { return nb::cast<bool>(progress(test, share)); });
            };
            validate(bench);
            new (self) Bench(std::move(bench));
          },
          nb::arg("gpu").none(), nb::arg("inject"), nb::arg("progress"))
      .def("use_kernel", use_kernel);

  nb::class_<PreflightOptions>(module, "PreflightOptions")
      .def(nb::init<>())
      .def_rw("tests", &PreflightOptions::tests)
      .def_rw("memory_bytes", &PreflightOptions::memory_bytes)
      .def_rw("memory_share", &PreflightOptions::memory_share)
      .def_rw("compute_seconds", &PreflightOptions::compute_seconds)
      .def_rw("inject_memory", &PreflightOptions::inject_memory)
      .def("validate", [](const PreflightOptions& options) { validate(options); });

  module.def("count_gpus", &count_gpus);
  module.def("describe_bundle", &describe_bundle);
  module.def("replay_bundle",
             [](const std::filesystem::path& bundle, const Bench& bench, int runs, double seconds) {
               return without_gil([&] { return replay_bundle(bundle, bench, {runs, seconds}); });
             });
  module.def("preflight", [](const Bench& bench, const PreflightOptions& options) {
    return without_gil([&] { return preflight(bench, options); });
  });
}

const Binding kBinding(bind_offline);

}  // namespace
}  // namespace aegis::python
