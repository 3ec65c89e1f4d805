#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "aegis/job.h"
#include "bindings.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

using Path = std::filesystem::path;

void bind_jobs(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("jobs");
  module.def("join_attempt",
             [](const Path& directory, std::string job, std::string name, std::string round) {
               const Joined joined =
                   join_attempt(directory, {std::move(job), std::move(name), std::move(round)});
               return std::pair{joined.attempt, joined.founded};
             });
  module.def("attempts_of_job", &attempts_of_job);
  module.def("read_attempts", &read_attempts);

  nb::class_<CheckpointLog>(module, "CheckpointLog")
      .def(nb::init<const Path&, int, int>())
      .def("begin",
           [](CheckpointLog& log, const Path& path, int64_t steps) { log.begin(path, steps); })
      .def("complete", [](CheckpointLog& log, const Path& path) { log.complete(path); });
}

const Binding kBinding(bind_jobs);

}  // namespace
}  // namespace aegis::python
