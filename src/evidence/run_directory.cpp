#include "evidence/run_directory.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <iomanip>
#include <random>

#include "aegis/report.h"
#include "core/text.h"
#include "evidence/writers.h"

namespace aegis {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAttemptPrefix = "attempt-";
/// Room for the first findings, in case the disk fills up later.
constexpr off_t kReservedBytes = 32 << 10;

std::string host_name() {
  // A container's own name does not say which node to drain.
  const char* given = std::getenv("AEGIS_SDC_HOST");
  // Under a hook, the same variable names the host of an earlier finding.
  if (given != nullptr && *given != '\0' && std::getenv("AEGIS_SDC_FINDING") == nullptr)
    return given;
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

}  // namespace

void refuse_directory(const fs::path& directory, std::error_code cause) {
  throw std::system_error(cause,
                          concat("cannot write to the run directory '", directory.string(), "'"));
}

std::string random_name() {
  std::random_device entropy;
  return concat(std::hex, std::setw(8), std::setfill('0'), entropy());
}

fs::path attempt_folder(int attempt) { return concat(kAttemptPrefix, attempt); }

std::map<int, fs::path> list_attempts(const fs::path& directory) {
  std::map<int, fs::path> attempts;
  for (const auto& entry : fs::directory_iterator(directory)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kAttemptPrefix)) continue;
    const auto number = parse_number<int>(name.substr(kAttemptPrefix.size()));
    if (number && *number >= 0 && *number < INT_MAX) attempts[*number] = entry.path();
  }
  return attempts;
}

int claim_attempt(const fs::path& directory) {
  try {
    fs::create_directories(directory);
    const auto attempts = list_attempts(directory);
    int attempt = attempts.empty() ? 0 : attempts.rbegin()->first + 1;
    while (!fs::create_directory(directory / attempt_folder(attempt))) ++attempt;
    return attempt;
  } catch (const fs::filesystem_error& error) {
    refuse_directory(directory, error.code());
  }
}

bool found_wrong_result(const fs::path& directory, int attempt) {
  // An NFS client remembers that a name was missing for up to a minute, or until its folder is
  // opened.
  const fs::path path = directory / attempt_folder(attempt);
  if (const int folder = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); folder >= 0)
    close(folder);
  std::error_code ignored;
  return fs::exists(path / kWrongResultMarker, ignored);
}

void write_acknowledgement(const fs::path& directory, const Json& record) {
  const fs::path folder = directory / kAcknowledgedFolder;
  std::error_code error;
  fs::create_directory(folder, error);
  if (error) refuse_directory(directory, error);
  replace_file(folder / concat(random_name(), kAcknowledgementSuffix), to_text(record));
}

ProcessFiles::ProcessFiles(const fs::path& directory, std::optional<int> attempt, int rank)
    : directory_(fs::absolute(directory)),
      attempt_(attempt ? *attempt : claim_attempt(directory)),
      host_(host_name()) {
  const fs::path folder = directory_ / attempt_folder(attempt_);
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse_directory(directory, error);
  if (access(folder.c_str(), W_OK) != 0)
    refuse_directory(directory, {errno, std::generic_category()});
  name_ = concat("rank", rank, "-", random_name());
}

fs::path ProcessFiles::own_path(std::string_view suffix) const {
  return directory_ / attempt_folder(attempt_) / concat(name_, suffix);
}

File& ProcessFiles::findings() {
  if (!findings_) findings_.emplace(own_path(kFindingsSuffix)).reserve(kReservedBytes);
  return *findings_;
}

void ProcessFiles::write_state(const Json& state) {
  findings();
  replace_file(own_path(kStateSuffix), to_text(state));
}

void ProcessFiles::append_finding(const Json& finding) {
  // After a failed write, any part of a line may end the file.
  if (std::exchange(line_torn_, true)) findings().truncate(findings_bytes_);
  const std::string line = to_text(finding) + "\n";
  findings().write(line);
  findings().sync();
  findings_bytes_ += std::ssize(line);
  line_torn_ = false;
}

void ProcessFiles::mark_wrong_result() {
  const File marker(directory_ / attempt_folder(attempt_) / kWrongResultMarker);
}

fs::path ProcessFiles::add_bundle(const Bundle& bundle) {
  fs::path path = attempt_folder(attempt_) / "evidence" / concat(name_, "-", bundles_++);
  write_bundle(directory_ / path, bundle);
  return path;
}

}  // namespace aegis
