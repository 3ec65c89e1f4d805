// Processes agree on an attempt through files that only their first writer fills.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <ranges>
#include <thread>

#include "aegis/job.h"
#include "aegis/report.h"
#include "core/text.h"
#include "evidence/run_directory.h"
#include "evidence/writers.h"

namespace aegis {
namespace {

namespace fs = std::filesystem;

/// A claim is created and then filled, so a reader may have to wait for its writer.
constexpr int kReadTries = 100;
constexpr auto kReadPause = std::chrono::milliseconds(20);

fs::path claims_of(const fs::path& directory, int attempt) {
  return directory / "claims" / std::to_string(attempt);
}

/// Names may hold any character, and be of any length.
std::string digest(std::string_view name) { return concat(std::hex, hash_text(name)); }

/// False if the file was already there.
bool create(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor >= 0) {
    close(descriptor);
  } else if (errno != EEXIST) {
    throw fs::filesystem_error("create", path, {errno, std::generic_category()});
  }
  return descriptor >= 0;
}

bool holds(const fs::path& path, std::string_view name, int tries = 1) {
  while (true) {
    std::ifstream file(path);
    if (std::string line; std::getline(file, line) && !file.eof()) return line == digest(name);
    if (--tries == 0) return false;
    std::this_thread::sleep_for(kReadPause);
  }
}

enum class Claim : uint8_t { kFirst, kShared, kLost };

Claim claim(const fs::path& path, std::string_view name) {
  if (!create(path)) return holds(path, name, kReadTries) ? Claim::kShared : Claim::kLost;
  File(path).write(digest(name) + "\n");
  return Claim::kFirst;
}

std::optional<Joined> try_to_join(const fs::path& directory, int attempt, const Seat& seat) {
  if (found_wrong_result(directory, attempt)) return std::nullopt;
  const fs::path claims = claims_of(directory, attempt);
  fs::create_directories(claims);
  const Claim job = claim(claims / "job", seat.job);
  if (job == Claim::kLost) return std::nullopt;
  if (!seat.round.empty() && claim(claims / "round", seat.round) == Claim::kLost)
    return std::nullopt;
  if (!create(claims / ("seat-" + digest(seat.name)))) return std::nullopt;
  // The folder comes last, so whoever lists an attempt can read whose it is.
  fs::create_directory(directory / attempt_folder(attempt));
  return Joined{attempt, job == Claim::kFirst};
}

}  // namespace

Joined join_attempt(const fs::path& directory, const Seat& seat) {
  try {
    fs::create_directories(directory);
    const auto attempts = list_attempts(directory);
    for (const int attempt : attempts | std::views::keys | std::views::reverse) {
      if (!holds(claims_of(directory, attempt) / "job", seat.job)) continue;
      if (const auto joined = try_to_join(directory, attempt, seat)) return *joined;
      break;
    }
    for (int attempt = attempts.empty() ? 0 : attempts.rbegin()->first + 1;; ++attempt) {
      if (const auto joined = try_to_join(directory, attempt, seat)) return *joined;
    }
  } catch (const fs::filesystem_error& error) {
    refuse_directory(directory, error.code());
  }
}

std::vector<int> attempts_of_job(const fs::path& directory, const std::string& job, int first) {
  std::vector<int> own;
  try {
    for (const auto& [attempt, folder] : list_attempts(directory)) {
      if (attempt >= first && holds(claims_of(directory, attempt) / "job", job))
        own.push_back(attempt);
    }
  } catch (const fs::filesystem_error&) {
    return own;
  }
  return own;
}

}  // namespace aegis
