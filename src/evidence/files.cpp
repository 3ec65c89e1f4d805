#include "evidence/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

namespace aegis {
namespace {

[[noreturn]] void fail(const std::filesystem::path& path) {
  throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
}

}  // namespace

File::File(std::filesystem::path path, mode_t mode)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, mode)) {
  if (descriptor_ < 0) fail(path_);
}

File::~File() { close(descriptor_); }

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (written < 0) fail(path_);
    bytes.remove_prefix(written);
  }
}

void File::sync() {
  if (fsync(descriptor_) != 0) fail(path_);
}

void File::truncate(off_t bytes) {
  if (TEMP_FAILURE_RETRY(ftruncate(descriptor_, bytes)) != 0) fail(path_);
}

void File::reserve(off_t bytes) const { fallocate(descriptor_, FALLOC_FL_KEEP_SIZE, 0, bytes); }

void replace_file(const std::filesystem::path& path, std::string_view content) {
  const std::filesystem::path draft = path.string() + ".tmp";
  std::filesystem::remove(draft);
  File(draft).write(content);
  std::filesystem::rename(draft, path);
}

}  // namespace aegis
