#include "evidence/checkpoints.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "aegis/job.h"
#include "core/clock.h"
#include "core/text.h"
#include "evidence/run_directory.h"
#include "evidence/writers.h"

namespace aegis {
namespace {

constexpr size_t kMostPaths = 8;

/// How far the findings leave a run's work free of doubt.
class Doubts {
 public:
  Doubts(const Json& findings, const Json& attempts) {
    for (const Json& finding : findings) {
      if (finding.at("verdict") == "unrepeatable") continue;
      const int attempt = finding.at("attempt");
      const Json& clean = finding.at("last_clean");
      int64_t& limit = clean_steps_.try_emplace(attempt, INT64_MAX).first->second;
      limit = std::min(limit, steps_through(clean));
      // Later attempts may have resumed from spoilt weights, until an operator says otherwise.
      // Nobody acknowledges a drill, so an old one says nothing about them.
      const bool old_drill =
          finding.at("drill") == true && attempts.back().at("attempt") != attempt;
      if (old_drill || !finding.at("acknowledged").is_null()) continue;
      const auto own = std::ranges::find(attempts, Json(attempt),
                                         [](const Json& one) { return one.at("attempt"); });
      const double time = clean.is_null() ? own->at("started") : clean.at("time");
      double& since = open_since_.try_emplace(attempt, INFINITY).first->second;
      since = std::min(since, time);
    }
  }

  static int64_t steps_through(const Json& moment) {
    return moment.is_null() ? 0 : std::min(moment.at("step").get<int64_t>(), INT64_MAX - 1) + 1;
  }

  /// Steps are exact within an attempt. Only the clocks compare one attempt with another.
  [[nodiscard]] bool spoil(int attempt, int64_t steps, double time) const {
    const auto limit = clean_steps_.find(attempt);
    if (limit != clean_steps_.end() && steps > limit->second) return true;
    return std::ranges::any_of(
        open_since_, [&](const auto& open) { return open.first != attempt && time > open.second; });
  }

 private:
  std::map<int, int64_t> clean_steps_;
  std::map<int, double> open_since_;
};

}  // namespace

CheckpointLog::CheckpointLog(const std::filesystem::path& directory, int attempt, int rank)
    : file_(std::filesystem::absolute(directory) / attempt_folder(attempt) /
            concat("rank", rank, "-", random_name(), kCheckpointsSuffix)),
      attempt_(attempt),
      rank_(rank) {}

void CheckpointLog::begin(const std::string& path, int64_t steps) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(saves_, [&](const Save& save) { return save.path == path; });
  if (saves_.size() == kMostSaves) saves_.erase(saves_.begin());
  saves_.push_back({path, steps, wall_seconds()});
  write();
}

void CheckpointLog::complete(const std::string& path) {
  const std::scoped_lock lock(mutex_);
  const auto save = std::ranges::find(saves_, path, &Save::path);
  if (save == saves_.end()) return;
  save->complete = true;
  write();
}

void CheckpointLog::write() const {
  Json saves = Json::array();
  for (const Save& save : saves_) {
    saves.push_back({{"path", save.path},
                     {"steps", save.steps},
                     {"time", save.time},
                     {"complete", save.complete}});
  }
  replace_file(
      file_,
      to_text({{"format", kFormat}, {"attempt", attempt_}, {"rank", rank_}, {"saves", saves}}));
}

void Checkpoints::add(const Json& record) {
  std::vector<std::pair<std::string, Save>> saves;
  for (const Json& save : record.at("saves")) {
    saves.emplace_back(save.at("path"), Save{Key(record.at("attempt"), save.at("steps")),
                                             save.at("time"), save.at("complete")});
  }
  for (auto& [path, save] : saves) {
    Save& last = saves_.try_emplace(std::move(path), save).first->second;
    if (last.key == save.key) {
      last.complete &= save.complete;
    } else if (last.key.first == save.key.first ? last.key < save.key : last.time < save.time) {
      last = save;
    }
  }
}

std::map<Checkpoints::Key, Checkpoints::Checkpoint> Checkpoints::by_step() const {
  std::map<Key, Checkpoint> checkpoints;
  for (const auto& [path, save] : saves_) {
    Checkpoint& checkpoint = checkpoints[save.key];
    checkpoint.time = std::max(checkpoint.time, save.time);
    checkpoint.complete &= save.complete;
    if (checkpoint.files++ < kMostPaths) checkpoint.paths.push_back(path);
  }
  return checkpoints;
}

size_t Checkpoints::count() const { return by_step().size(); }

Json Checkpoints::newest_before(const Json& findings, const Json& attempts) const {
  if (saves_.empty()) return nullptr;
  const Doubts doubts(findings, attempts);
  const std::map<Key, Checkpoint> checkpoints = by_step();
  const auto found = std::find_if(checkpoints.rbegin(), checkpoints.rend(), [&](const auto& entry) {
    const auto& [key, checkpoint] = entry;
    return checkpoint.complete && !doubts.spoil(key.first, key.second, checkpoint.time);
  });
  if (found == checkpoints.rend()) return nullptr;
  const auto& [key, checkpoint] = *found;
  const bool settled = std::ranges::any_of(attempts, [key = key](const Json& attempt) {
    return attempt.at("attempt") == key.first &&
           key.second <= Doubts::steps_through(attempt.at("last_clean"));
  });
  return {{"attempt", key.first},      {"steps", key.second},       {"time", checkpoint.time},
          {"paths", checkpoint.paths}, {"files", checkpoint.files}, {"settled", settled}};
}

}  // namespace aegis
