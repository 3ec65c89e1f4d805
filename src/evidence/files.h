// File writes that survive a crash of the process. Failures throw `std::system_error`.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string_view>

namespace aegis {

/// The version of the run directory and of bundles.
inline constexpr int kFormat = 1;

class File {
 public:
  /// Creates the file if need be, and appends to it.
  explicit File(std::filesystem::path path, mode_t mode = 0666);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  void write(std::string_view bytes);
  void sync();
  void truncate(off_t bytes);
  /// Sets disk space aside without changing the file's size, where the file system can.
  void reserve(off_t bytes) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

/// Readers see the old content or the new, never a part.
void replace_file(const std::filesystem::path& path, std::string_view content);

}  // namespace aegis
