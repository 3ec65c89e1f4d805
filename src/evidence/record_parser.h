#pragma once

#include <string_view>

#include "core/json.h"

namespace aegis {

/// Parses one stored record, which may be damaged. Throws `std::runtime_error`, naming the cause.
Json parse_record(std::string_view text);

}  // namespace aegis
