// The layout of a run directory (docs/formats.md). Each process writes only files of its own, so
// a shared file system needs no locks.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "evidence/bundle.h"
#include "evidence/files.h"

namespace aegis {

inline constexpr std::string_view kStateSuffix = ".state.json";
inline constexpr std::string_view kFindingsSuffix = ".findings.jsonl";
/// An empty file in an attempt's folder, so that a launcher can poll one name.
inline constexpr std::string_view kWrongResultMarker = "WRONG_RESULT";
inline constexpr std::string_view kAcknowledgedFolder = "acknowledged";
inline constexpr std::string_view kAcknowledgementSuffix = ".ack.json";

std::filesystem::path attempt_folder(int attempt);
/// The attempts in a run directory, by number.
std::map<int, std::filesystem::path> list_attempts(const std::filesystem::path& directory);

void write_acknowledgement(const std::filesystem::path& directory, const Json& record);

/// One process's files. For one thread at a time.
class ProcessFiles {
 public:
  /// Checks that the directory can be written. Files appear only once there is something to say.
  ProcessFiles(const std::filesystem::path& directory, std::optional<int> attempt, int rank);

  [[nodiscard]] const std::filesystem::path& directory() const { return directory_; }
  [[nodiscard]] int attempt() const { return attempt_; }
  [[nodiscard]] const std::string& host() const { return host_; }
  /// Unique in the run directory.
  [[nodiscard]] const std::string& name() const { return name_; }

  void write_state(const Json& state);
  /// On disk when this returns. If it throws, it may be called again.
  void append_finding(const Json& finding);
  void mark_wrong_result();
  /// Returns the bundle's path, relative to the run directory.
  std::filesystem::path add_bundle(const Bundle& bundle);

 private:
  File& findings();
  [[nodiscard]] std::filesystem::path own_path(std::string_view suffix) const;

  std::filesystem::path directory_;
  int attempt_;
  std::string host_;
  std::string name_;
  std::optional<File> findings_;
  off_t findings_bytes_ = 0;
  bool line_torn_ = false;
  int bundles_ = 0;
};

}  // namespace aegis
