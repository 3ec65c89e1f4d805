// What the processes of one job share in a run directory. Nothing here needs a Guard or a GPU.
#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "aegis/tensor.h"

namespace aegis {

/// A process's place in a job.
struct Seat {
  /// The same for all its processes. A later start of the job may repeat it.
  std::string job;
  /// Different for each of them, such as the rank.
  std::string name;
  /// Tells the memberships of an elastic job apart. Empty fits any.
  std::string round;
};

struct Joined {
  int attempt = 0;
  /// True for one of the processes that join an attempt.
  bool founded = false;
};

/// Gives the processes of a job one attempt, for `Options::attempt`, with no exchange and no lock.
/// A seat that is already taken means that the job has started again, which begins a new attempt.
/// Throws `std::system_error` if the directory cannot be written.
AEGIS_API Joined join_attempt(const std::filesystem::path& directory, const Seat& seat);

/// The job's attempts from `first` on, in order. What cannot be read is left out.
AEGIS_API std::vector<int> attempts_of_job(const std::filesystem::path& directory,
                                           const std::string& job, int first = 0);

/// As `read_report`, for the attempts of one job.
AEGIS_API std::string read_attempts(const std::filesystem::path& directory,
                                    const std::vector<int>& attempts);

/// Records the newest checkpoints of one process, so that a report can name the one to resume from.
/// Safe to call from any thread. Both calls throw `std::system_error` if they cannot write.
class AEGIS_API CheckpointLog {
 public:
  static constexpr size_t kMostSaves = 32;

  CheckpointLog(const std::filesystem::path& directory, int attempt, int rank);

  /// Call it before the first byte is written, since from then on what `path` held is gone.
  /// `steps` is the number of steps whose updates the checkpoint holds.
  void begin(const std::string& path, int64_t steps);
  void complete(const std::string& path);

 private:
  struct Save {
    std::string path;
    int64_t steps = 0;
    double time = 0;
    bool complete = false;
  };

  void write() const;

  std::filesystem::path file_;
  int attempt_;
  int rank_;
  std::mutex mutex_;
  std::vector<Save> saves_;
};

}  // namespace aegis
