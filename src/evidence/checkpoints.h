// Picks the checkpoint to resume from, among those that processes have recorded.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/json.h"

namespace aegis {

inline constexpr std::string_view kCheckpointsSuffix = ".checkpoints.json";

class Checkpoints {
 public:
  /// Throws, and changes nothing, if the record is malformed.
  void add(const Json& record);

  /// The report's `checkpoint`, from its `findings` and `attempts`. Null if none will do.
  [[nodiscard]] Json newest_before(const Json& findings, const Json& attempts) const;
  /// The number of recorded checkpoints, usable or not.
  [[nodiscard]] size_t count() const;

 private:
  /// The attempt, and the number of its steps that a checkpoint holds.
  using Key = std::pair<int, int64_t>;

  struct Save {
    Key key;
    double time = 0;
    bool complete = false;
  };

  /// What all ranks saved after one step.
  struct Checkpoint {
    double time = 0;
    bool complete = true;
    size_t files = 0;
    Json paths = Json::array();
  };

  [[nodiscard]] std::map<Key, Checkpoint> by_step() const;

  /// The last save to each path, which has replaced any earlier one.
  std::map<std::string, Save> saves_;
};

}  // namespace aegis
