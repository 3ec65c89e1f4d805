// Calls between the library and Python. The library runs without the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

#include "aegis/interrupted.h"

namespace aegis::python {

/// Marks the calling thread as inside a hooked operator, or inside the library. Operators that are
/// called from there are part of that one, and pass through.
class Inside {
 public:
  Inside() : was_(std::exchange(flag(), true)) {}
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside() { flag() = was_; }

  static bool now() { return flag(); }

 private:
  static bool& flag() {
    thread_local bool inside = false;
    return inside;
  }

  bool was_;
};

/// An exception that ends the program, such as Ctrl-C, and was raised inside a callback.
inline std::exception_ptr& interrupt() {
  thread_local std::exception_ptr pending;
  return pending;
}

/// Runs the library for Python.
template <typename Call>
void call_library(const Call& call) {
  try {
    const nanobind::gil_scoped_release release;
    call();
  } catch (const std::exception&) {
    if (!interrupt()) throw;
  }
  if (interrupt()) std::rethrow_exception(std::exchange(interrupt(), nullptr));
}

/// Keeps the exception that is being handled, if it is meant for the program.
inline bool keep_for_the_program(const nanobind::python_error& error) {
  try {
    const auto signals = nanobind::module_::import_("aegis_sdc.signals");
    if (nanobind::cast<bool>(signals.attr("is_for_the_program")(error.value())))
      interrupt() = std::current_exception();
  } catch (const nanobind::python_error&) {
    // Only another signal makes the rule raise.
    interrupt() = std::current_exception();
  }
  return interrupt() != nullptr;
}

/// Runs Python for the library. The library takes any failure for its own, so an interrupt that
/// was meant for the program is raised again once the program is back in control.
template <typename Call>
auto call_python(const Call& call) {
  const nanobind::gil_scoped_acquire gil;
  const Inside inside;
  try {
    return call();
  } catch (const nanobind::python_error& error) {
    const std::string message = nanobind::repr(error.value()).c_str();
    if (keep_for_the_program(error)) throw Interrupted(message);
    throw std::runtime_error(message);
  }
}

}  // namespace aegis::python
