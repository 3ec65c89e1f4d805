// The body of the hook on PyTorch's matmul operators.
#include "aegis/matmul.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "aegis/hook_time.h"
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

/// A call as the dispatcher hands it over: a key set, the tensors, and keywords or null.
struct Arguments {
  PyObject* args;
  PyObject* kwargs;
  Matmul call;
  /// Null for the functional forms.
  nb::handle out;

  [[nodiscard]] Py_ssize_t tensors() const { return PyTuple_Size(args) - 1; }
  [[nodiscard]] nb::handle tensor(Py_ssize_t index) const {
    return PyTuple_GetItem(args, index + 1);
  }
  [[nodiscard]] nb::object pass_to(nb::handle kernel) const {
    PyObject* result = PyObject_Call(kernel.ptr(), args, kwargs);
    if (result == nullptr) throw nb::python_error();
    return nb::steal(result);
  }

  bool read(const Form& form) {
    call.op = form.op.c_str();
    const int first = form.has_addend ? 1 : 0;
    if (tensors() != first + 2 || !read_view(tensor(first), call.a) ||
        !read_view(tensor(first + 1), call.b))
      return false;
    if (call.a.rank != form.rank) return false;
    if (form.has_addend && (!read_view(tensor(0), call.addend) || call.addend.span_bytes() == 0))
      return false;
    if (form.in_place) out = tensor(0);
    if (kwargs != nullptr && !read_keywords()) return false;
    if (!out) return true;
    if (!read_view(out, call.out) || call.out.dtype != call.a.dtype ||
        call.out.device != call.a.device)
      return false;
    // An empty `out=` asks for new memory, as the functional form does.
    if (call.out.span_bytes() == 0) call.out.data = nullptr;
    return true;
  }

  bool read_keywords() {
    for (const auto [key, value] : nb::borrow<nb::dict>(kwargs)) {
      const auto name = nb::cast<std::string_view>(key);
      if (name == "out") {
        out = value;
      } else if ((name != "alpha" && name != "beta") ||
                 !read_scalar(value, name == "alpha" ? call.alpha : call.beta)) {
        return false;
      }
    }
    return true;
  }
};

/// Python finds an attribute several times faster by an interned name.
struct Names {
  nb::handle active = PyUnicode_InternFromString("active");
  nb::handle is_inference = PyUnicode_InternFromString("is_inference");
  nb::handle is_shared = PyUnicode_InternFromString("is_shared");
  nb::handle locate = PyUnicode_InternFromString("locate");
  nb::handle version = PyUnicode_InternFromString("_version");
};

const Names& names() {
  static const Names all;
  return all;
}

/// Notices writes to the operands by other threads, and the chance of them by other processes.
class RaceWatch {
 public:
  RaceWatch(const Form& form, const Arguments& given, MatmulCheck& check) : check_(check) {
    // The result of an in-place form, which comes first, is the call's own to write.
    for (int i = form.in_place ? 1 : 0; check && i < given.tensors(); ++i) {
      const nb::handle tensor = given.tensor(i);
      const auto says = [&](nb::handle method) { return tensor.attr(method)().is(Py_True); };
      if (given.call.a.device.kind == DeviceKind::kCpu && says(names().is_shared))
        check.note_race();
      // Tensors of inference mode have no version.
      if (!says(names().is_inference)) versioned_.at(i) = tensor;
    }
    versions_ = versions();
  }

  void finish() {
    if (versions() != versions_) check_.note_race();
  }

 private:
  [[nodiscard]] int64_t versions() const {
    int64_t sum = 0;
    for (const nb::handle tensor : versioned_) {
      if (tensor) sum += nb::cast<int64_t>(nb::getattr(tensor, names().version, nb::int_(0)));
    }
    return sum;
  }

  MatmulCheck& check_;
  std::array<nb::handle, 3> versioned_;
  int64_t versions_;
};

/// PyTorch's way into a hook and out to its kernel cannot be timed, and takes ten times as long
/// when a large operator has emptied the caches. Reading the arguments slows down alike, and can
/// be.
bool read_and_price(const Form& form, Arguments& given) {
  constexpr double kCrossingPerRead = 5;
  // Anything longer was pre-empted.
  constexpr std::chrono::duration<double> kLongestRead = std::chrono::microseconds(20);
  const auto start = std::chrono::steady_clock::now();
  const bool understood = given.read(form);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  HookTime::add(kCrossingPerRead * std::min(taken, kLongestRead).count());
  return understood;
}

class MatmulHook {
 public:
  /// The session owns the hook. The functions are those of `aegis_sdc.pytorch.sensors.matmul`, and
  /// live as long as it.
  MatmulHook(nb::handle session, Guard& guard, nb::handle own_kernel, nb::handle new_output)
      : session_(session),
        new_output_(new_output),
        sensor_(guard, [own_kernel](const Matmul& call) { call_own_matmul(own_kernel, call); }) {
    newest = this;
  }
  MatmulHook(const MatmulHook&) = delete;
  MatmulHook& operator=(const MatmulHook&) = delete;
  ~MatmulHook() {
    if (newest == this) newest = nullptr;
  }

  /// The hook of that session, if it is known without asking Python.
  static MatmulHook* of(nb::handle session) {
    return newest != nullptr && newest->session_.is(session) ? newest : nullptr;
  }

  nb::object dispatch(const Form& form, nb::handle original, Arguments& given) {
    const nb::object session = nb::borrow(session_);
    const Inside inside;
    if (!read_and_price(form, given)) {
      sensor_.count_unchecked("unsupported type or form");
      return given.pass_to(original);
    }
    if (sensor_.rests(given.call)) return given.pass_to(original);
    const auto [layer, pass] =
        nb::cast<std::pair<LayerId, uint8_t>>(session.attr(names().locate)());
    const Where where{layer, static_cast<Pass>(pass)};
    MatmulCheck check;
    call_library([&] { check = sensor_.begin(given.call, where); });

    RaceWatch race(form, given, check);
    if (check.wants_output()) {
      const bool has_memory = given.call.out.data != nullptr;
      nb::object out =
          has_memory ? nb::borrow(given.out)
                     : new_output_(nb::handle(given.args), given.out ? given.out : nb::none());
      const auto view = out.is_none() ? std::nullopt : view_of(out);
      bool computed = false;
      if (view) call_library([&] { computed = check.compute(*view); });
      if (computed) {
        race.finish();
        return out;
      }
    }
    nb::object result = given.pass_to(original);
    if (const auto view = check ? view_of(result) : std::nullopt)
      call_library([&] { check.finish(*view); });
    race.finish();
    return result;
  }

  void count_unchecked(std::string_view reason) {
    if (!Inside::now()) sensor_.count_unchecked(reason);
  }

 private:
  /// The GIL guards it.
  static inline MatmulHook* newest = nullptr;

  nb::handle session_;
  nb::handle new_output_;
  MatmulSensor sensor_;
};

/// What PyTorch calls in the place of its own kernel. In a step that rests, no Python code runs.
struct MatmulKernelOverride {
  Form form;
  /// The variables of `aegis_sdc.pytorch.runtime`.
  nb::dict runtime;
  nb::object current_hook;
  nb::object original;

  [[nodiscard]] nb::object run(Arguments given) const {
    if (Inside::now()) return given.pass_to(original);
    if (MatmulHook* hook = MatmulHook::of(PyDict_GetItem(runtime.ptr(), names().active.ptr())))
      return hook->dispatch(form, original, given);
    const nb::object found = current_hook();
    return found.is_none() ? given.pass_to(original)
                           : nb::cast<MatmulHook&>(found).dispatch(form, original, given);
  }

  static PyObject* call(PyObject* self, PyObject* args, PyObject* kwargs) {
    try {
      return nb::inst_ptr<MatmulKernelOverride>(self)->run({args, kwargs, {}, {}}).release().ptr();
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  }
};

void bind_matmul(nb::module_& parent) {
  const nb::module_ module = parent.def_submodule("matmul");
  nb::class_<Form>(module, "Form").def(nb::init<std::string, int, bool, bool>());
  nb::class_<MatmulHook>(module, "Hook")
      .def(nb::init<nb::handle, Guard&, nb::handle, nb::handle>())
      .def("count_unchecked", &MatmulHook::count_unchecked);
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(MatmulKernelOverride::call)},
                                {0, nullptr}};
  nb::class_<MatmulKernelOverride>(module, "Kernel", nb::type_slots(slots))
      .def(nb::init<Form, nb::dict, nb::object, nb::object>());
}

const Binding kBinding(bind_matmul);

}  // namespace
}  // namespace aegis::python
