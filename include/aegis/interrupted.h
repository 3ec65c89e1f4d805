#pragma once

#include <stdexcept>

#include "aegis/tensor.h"

namespace aegis {

/// For a host or a kernel to throw when the program cuts it short, as for a timeout. The operation
/// goes unchecked as after any failure, but with no warning.
class AEGIS_API Interrupted : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace aegis
