// The body of the hook on PyTorch's matmul operators.
#include "aegis/matmul.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "bindings.h"
#include "callbacks.h"
#include "tensors.h"
#include "torch_calls.h"

namespace nb = nanobind;

namespace aegis::python {
namespace {

/// One overload of an operator. Its hook keeps it for the life of the process.
struct Form {
  std::string op;
  int rank;
  bool has_addend;
  bool in_place;
};

bool read_view(nb::handle tensor, TensorView& view) {
  const auto found = view_of(tensor);
  if (found) view = *found;
  return found.has_value();
}

bool read_scalar(nb::handle scalar, double& value) {
  return (PyFloat_Check(scalar.ptr()) || PyLong_Check(scalar.ptr())) && nb::try_cast(scalar, value);
}

/// A call as the dispatcher hands it over.
struct Arguments {
  Matmul call;
  /// Null for the functional forms.
  nb::handle out;

  bool read(const Form& form, const nb::tuple& args, const nb::dict& kwargs) {
    call.op = form.op.c_str();
    const size_t first = form.has_addend ? 1 : 0;
    if (args.size() != first + 2 || !read_view(args[first], call.a) ||
        !read_view(args[first + 1], call.b))
      return false;
    if (call.a.rank != form.rank) return false;
    if (form.has_addend && (!read_view(args[0], call.addend) || call.addend.span_bytes() == 0))
      return false;
    if (form.in_place) out = args[0];
    for (const auto [key, value] : kwargs) {
      const std::string_view name = nb::cast<std::string_view>(key);
      if (name == "out") {
        out = value;
      } else if ((name != "alpha" && name != "beta") ||
                 !read_scalar(value, name == "alpha" ? call.alpha : call.beta)) {
        return false;
      }
    }
    if (!out) return true;
    if (!read_view(out, call.out) || call.out.dtype != call.a.dtype ||
        call.out.device != call.a.device)
      return false;
    // An empty `out=` asks for new memory, as the functional form does.
    if (call.out.span_bytes() == 0) call.out.data = nullptr;
    return true;
  }
};

/// Notices writes to the operands by other threads, and the chance of them by other processes.
class RaceWatch {
 public:
  /// The result of an in-place form, which comes first, is the call's own to write.
  RaceWatch(const Form& form, const nb::tuple& args, Device device, MatmulCheck& check)
      : args_(args),
        first_(form.in_place ? 1 : 0),
        check_(check),
        versions_(check ? versions() : 0) {
    if (!check || device.kind != DeviceKind::kCpu) return;
    for (size_t i = first_; i < args.size(); ++i) {
      if (args[i].attr("is_shared")().is(nb::bool_(true))) check.note_race();
    }
  }

  void finish() {
    if (check_ && versions() != versions_) check_.note_race();
  }

 private:
  [[nodiscard]] int64_t versions() const {
    int64_t sum = 0;
    for (size_t i = first_; i < args_.size(); ++i) {
      // Tensors of inference mode have no version.
      if (args_[i].attr("is_inference")().is(nb::bool_(true))) continue;
      sum += nb::cast<int64_t>(nb::getattr(args_[i], "_version", nb::int_(0)));
    }
    return sum;
  }

  const nb::tuple& args_;
  size_t first_;
  MatmulCheck& check_;
  int64_t versions_;
};

class MatmulHook {
 public:
  /// The functions are those of `aegis_sdc.pytorch.sensors.matmul`, and live as long as it.
  MatmulHook(Guard& guard, nb::handle own_kernel, nb::handle new_output)
      : guard_(guard),
        new_output_(new_output),
        sensor_(guard, [own_kernel](const Matmul& call) { call_own_matmul(own_kernel, call); }) {}

  nb::object dispatch(const Form& form, nb::handle locate, nb::handle original, nb::handle keyset,
                      const nb::tuple& args, const nb::dict& kwargs) {
    if (Inside::now()) return original(keyset, *args, **kwargs);
    const Inside inside;
    Arguments given;
    if (!given.read(form, args, kwargs)) {
      sensor_.count_unchecked("unsupported type or form");
      return original(keyset, *args, **kwargs);
    }
    // Finding the site is also what stops a program that has no steps.
    bool rests = false;
    if (!guard_.must_stop()) call_library([&] { rests = sensor_.rests(given.call); });
    if (rests) return original(keyset, *args, **kwargs);
    const auto [layer, pass] = nb::cast<std::pair<LayerId, uint8_t>>(locate());
    const Where where{layer, static_cast<Pass>(pass)};
    MatmulCheck check;
    call_library([&] { check = sensor_.begin(given.call, where); });

    RaceWatch race(form, args, given.call.a.device, check);
    if (check.wants_output()) {
      const bool has_memory = given.call.out.data != nullptr;
      nb::object out = has_memory ? nb::borrow(given.out)
                                  : new_output_(args, given.out ? given.out : nb::none());
      const auto view = out.is_none() ? std::nullopt : view_of(out);
      bool computed = false;
      if (view) call_library([&] { computed = check.compute(*view); });
      if (computed) {
        race.finish();
        return out;
      }
    }
    nb::object result = original(keyset, *args, **kwargs);
    if (const auto view = check ? view_of(result) : std::nullopt)
      call_library([&] { check.finish(*view); });
    race.finish();
    return result;
  }

  void count_unchecked(std::string_view reason) {
    if (!Inside::now()) sensor_.count_unchecked(reason);
  }

 private:
  Guard& guard_;
  nb::handle new_output_;
  MatmulSensor sensor_;
};

void bind_matmul(nb::module_& parent) {
  const nb::module_ module = parent.def_submodule("matmul");
  nb::class_<Form>(module, "Form").def(nb::init<std::string, int, bool, bool>());
  nb::class_<MatmulHook>(module, "Hook")
      .def(nb::init<Guard&, nb::handle, nb::handle>())
      .def("dispatch", &MatmulHook::dispatch)
      .def("count_unchecked", &MatmulHook::count_unchecked);
}

const Binding kBinding(bind_matmul);

}  // namespace
}  // namespace aegis::python
