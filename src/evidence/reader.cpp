#include "evidence/reader.h"

#include <algorithm>
#include <fstream>
#include <stdexcept>

#include "aegis/job.h"
#include "aegis/report.h"
#include "core/text.h"
#include "evidence/record_parser.h"
#include "evidence/report.h"
#include "evidence/run_directory.h"

namespace aegis {
namespace {

namespace fs = std::filesystem;

/// Far above anything that a process writes.
constexpr uintmax_t kLargestFile = 64 << 20;
constexpr int kMostRecords = 20000;

/// Every file is one record per line, so a line that was cut off spoils no other.
void read_records(const fs::path& path, Report& report, void (Report::*add)(Json)) {
  const std::string label = path.parent_path().filename() / path.filename();
  std::error_code error;
  if (fs::file_size(path, error) > kLargestFile) {
    return report.add_problem(concat(label, ": ", error ? error.message() : "larger than 64 MB"));
  }
  std::ifstream file(path);
  if (!file) return report.add_problem(concat(label, ": ", std::generic_category().message(errno)));
  int records = 0;
  std::string line;
  for (int number = 1; std::getline(file, line); ++number) {
    if (trimmed(line).empty()) continue;
    if (++records > kMostRecords) return report.add_problem(label + ": too many lines");
    try {
      (report.*add)(parse_record(line));
    } catch (const Json::exception&) {
      report.add_problem(concat(label, ", line ", number, ": cut off or damaged"));
    } catch (const std::runtime_error& refusal) {
      report.add_problem(concat(label, ", line ", number, ": ", refusal.what()));
    }
  }
  if (file.bad()) return report.add_problem(label + ": reading it failed");
  if (records == 0 && add != &Report::add_finding) report.add_problem(label + ": empty");
}

void read_folder(const fs::path& folder, Report& report) {
  std::vector<fs::path> paths;
  try {
    for (const auto& entry : fs::directory_iterator(folder)) paths.push_back(entry.path());
  } catch (const fs::filesystem_error& error) {
    report.add_problem(concat(folder.filename().string(), ": ", error.code().message()));
  }
  std::ranges::sort(paths);
  for (const fs::path& path : paths) {
    for (const auto& [suffix, add] : {std::pair{kStateSuffix, &Report::add_state},
                                      {kFindingsSuffix, &Report::add_finding},
                                      {kCheckpointsSuffix, &Report::add_checkpoints},
                                      {kAcknowledgementSuffix, &Report::add_acknowledgement}}) {
      if (path.native().ends_with(suffix)) read_records(path, report, add);
    }
  }
}

}  // namespace

Json load_report(const fs::path& directory, const std::vector<int>& only) {
  // A path need not be UTF-8, and a message must be.
  const std::string name = Json::parse(to_text(directory.string()));
  std::map<int, fs::path> attempts;
  try {
    attempts = list_attempts(directory);
  } catch (const fs::filesystem_error& error) {
    throw std::runtime_error(concat("cannot read '", name, "': ", error.code().message()));
  }
  if (attempts.empty()) {
    throw std::runtime_error(
        concat("'", name, "' is not a run directory: it has no attempt-N folder"));
  }
  Report report;
  for (const auto& [number, folder] : attempts) {
    if (!only.empty() && std::ranges::find(only, number) == only.end()) continue;
    // The marker is written after its finding, so it is read before it.
    report.add_attempt(number, found_wrong_result(directory, number));
    read_folder(folder, report);
  }
  std::error_code error;
  if (fs::exists(directory / kAcknowledgedFolder, error))
    read_folder(directory / kAcknowledgedFolder, report);
  return std::move(report).to_json();
}

std::string read_report(const fs::path& directory, std::optional<int> attempt) {
  return read_attempts(directory, attempt ? std::vector{*attempt} : std::vector<int>{});
}

std::string read_attempts(const fs::path& directory, const std::vector<int>& attempts) {
  return to_text(load_report(directory, attempts));
}

}  // namespace aegis
