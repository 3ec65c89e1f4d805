#pragma once

#include <filesystem>
#include <string>

#include "aegis/finding.h"
#include "core/json.h"

namespace aegis {

/// Empty if the record has no such member.
inline std::string text(const Json& record, const char* name) { return record.value(name, ""); }

/// A finding in plain words: what happened, where, the last clean step, and what to do next.
std::string describe(Verdict verdict, const Json& finding, const std::filesystem::path& directory);

/// What to do about an open finding, now that its blame and the whole job's last clean step are
/// known.
std::string advise(const Json& finding, const Json& last_clean);

std::string device_name(const Json& finding);
std::string describe_place(const Json& finding);
/// A step and the time at which it ended, or null.
std::string describe_moment(const Json& moment);
std::string describe_time(double wall_seconds);

}  // namespace aegis
