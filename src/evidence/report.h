// Merges what processes have written into one report.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/json.h"
#include "evidence/checkpoints.h"

namespace aegis {

class Report {
 public:
  /// These four throw, and change nothing, if the record is malformed or of a newer format.
  void add_state(Json state);
  void add_finding(Json finding);
  void add_acknowledgement(Json record);
  void add_checkpoints(Json record);
  /// `marked` is whether its folder says that a wrong result was found.
  void add_attempt(int number, bool marked);
  void add_problem(std::string problem);

  [[nodiscard]] Json to_json() &&;

 private:
  /// A step, and the wall time at which it ended.
  struct Moment {
    int64_t step = -1;
    double time = 0;
  };

  struct Attempt {
    int64_t processes = 0;
    int64_t unfinished = 0;
    int64_t steps = 0;
    double started = 0;
    double updated = 0;
    std::optional<Moment> last_clean;
    bool marked = false;
    bool has_wrong_result = false;

    void limit_clean(const Json& moment);
    [[nodiscard]] Json to_json(int number) const;
  };

  [[nodiscard]] Json take_findings();
  [[nodiscard]] Json list_processes() const;
  [[nodiscard]] Json list_problems() const;

  std::map<int, Attempt> attempts_;
  Json totals_ = {
      {"dismissed", 0}, {"unsettled", 0}, {"unlisted", 0}, {"coverage", Json::object()}};
  std::vector<Json> findings_;
  std::vector<Json> processes_;
  Checkpoints checkpoints_;
  /// By the id of the finding.
  std::map<std::string, Json> acknowledgements_;
  std::map<std::string, int64_t> warnings_;
  std::vector<std::string> problems_;
};

}  // namespace aegis
