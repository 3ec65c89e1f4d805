// Reads the files of a run directory into a report.
#pragma once

#include <filesystem>
#include <vector>

#include "core/json.h"

namespace aegis {

/// `read_report`, before it is turned into text. With no attempt named, it reads them all.
Json load_report(const std::filesystem::path& directory, const std::vector<int>& only = {});

}  // namespace aegis
