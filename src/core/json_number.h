// JSON has no NaN or infinity, so findings hold those as text.
#pragma once

#include <cmath>

#include "core/json.h"
#include "core/text.h"

namespace aegis {

inline Json number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

/// The inverse of `number`. Throws for anything but a number or text.
inline double number_in(const Json& json) {
  return json.is_string() ? parse_number<double>(json.get<std::string>()).value_or(NAN)
                          : json.get<double>();
}

}  // namespace aegis
