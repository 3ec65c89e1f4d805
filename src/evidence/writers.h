// What the writers of a run directory share.
#pragma once

#include <filesystem>
#include <string>
#include <system_error>

namespace aegis {

/// Containers repeat host names and process ids, so file names are random.
std::string random_name();

/// Throws `std::system_error`, with words for the user.
[[noreturn]] void refuse_directory(const std::filesystem::path& directory, std::error_code cause);

}  // namespace aegis
