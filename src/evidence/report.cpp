#include "evidence/report.h"

#include <algorithm>
#include <stdexcept>

#include "core/text.h"
#include "evidence/blame.h"
#include "evidence/files.h"
#include "evidence/liveness.h"
#include "evidence/status.h"

namespace aegis {
namespace {

constexpr size_t kMostProblems = 100;
constexpr size_t kMostWarnings = 100;

void require_known_format(const Json& record) {
  const int format = record.at("format");
  if (format > kFormat) {
    throw std::runtime_error(concat("it has format ", format, ", and this release reads up to ",
                                    kFormat, "; upgrade aegis-sdc"));
  }
}

void require(bool holds) {
  if (!holds) throw std::runtime_error("cut off or damaged");
}

void require_members(const Json& record, bool (Json::*is_kind)() const noexcept,
                     std::initializer_list<const char*> names) {
  for (const char* name : names) require((record.at(name).*is_kind)());
}

void require_all(const Json& object, bool (Json::*is_kind)() const noexcept) {
  require(object.is_object() && std::ranges::all_of(object, is_kind));
}

void require_device(const Json& record) {
  require(record.at("device").is_string());
  require_all(record.at("hardware"), &Json::is_string);
}

/// A process's entry in the report.
Json summarise_process(const Json& state) {
  require_members(state, &Json::is_string, {"process", "host", "version", "on_sdc", "pid_space"});
  require_members(state, &Json::is_number_integer, {"attempt", "rank", "pid", "steps"});
  require(state.at("budget").is_number() || state.at("budget") == "full");
  require(state.at("devices").is_array());
  for (const Json& device : state.at("devices")) require_device(device);
  require_all(state.at("software"), &Json::is_string);
  const Json& counts = state.at("counts");
  require_members(counts, &Json::is_number, {"dismissed", "unsettled", "unlisted"});
  require_all(counts.at("coverage"), &Json::is_object);
  if (counts.contains("cost")) {
    require_all(counts["cost"], &Json::is_number);
    require(counts["cost"].contains("elapsed"));
  }

  uint64_t seen = 0;
  uint64_t checked = 0;
  auto unverified = counts.at("unsettled").get<uint64_t>();
  for (const Json& row : counts.at("coverage")) {
    require_members(row, &Json::is_number,
                    {"seen", "checked", "work_seen", "work_checked", "blocks", "dropped_flags",
                     "non_finite_blocks"});
    for (const char* name : {"routes", "unchecked"}) require_all(row.at(name), &Json::is_number);
    seen += row.at("seen").get<uint64_t>();
    checked += row.at("checked").get<uint64_t>();
    unverified += row.at("dropped_flags").get<uint64_t>();
  }
  Json process = {
      {"state", state.at("finished").get<bool>()                                        ? "finished"
                : is_alive(state.at("pid_space"), state.at("pid"), state.at("updated")) ? "running"
                                                                                        : "died"},
      {"seen", seen},
      {"checked", checked},
      {"unverified", unverified}};
  for (const char* name : {"process", "attempt", "rank", "host", "started", "updated", "steps",
                           "budget", "on_sdc", "devices", "version", "software"}) {
    process[name] = state.at(name);
  }
  return process;
}

/// All costs together, as a share of the processes' time.
void add_share(Json& cost) {
  const double elapsed = cost.at("elapsed");
  double all = 0;
  for (const Json& seconds : cost) all += seconds.get<double>();
  cost["share"] = elapsed > 0 ? (all - elapsed) / elapsed : 0;
}

/// Adds the numbers of one tree to those of another.
void add_counts(Json& total, const Json& counts) {
  if (counts.is_object()) {
    if (total.is_null()) total = Json::object();
    for (const auto& [name, value] : counts.items()) add_counts(total[name], value);
  } else if (counts.is_number_float() || total.is_number_float()) {
    total = (total.is_null() ? 0 : total.get<double>()) + counts.get<double>();
  } else {
    total = (total.is_null() ? 0 : total.get<uint64_t>()) + counts.get<uint64_t>();
  }
}

}  // namespace

void Report::Attempt::limit_clean(const Json& moment) {
  const Moment limit = moment.is_null() ? Moment{} : Moment{moment.at("step"), moment.at("time")};
  if (!last_clean || limit.step < last_clean->step) last_clean = limit;
}

Json Report::Attempt::to_json(int number) const {
  Json clean;
  if (last_clean && last_clean->step >= 0) {
    clean = {{"attempt", number}, {"step", last_clean->step}, {"time", last_clean->time}};
  }
  return {{"attempt", number},      {"started", started},       {"updated", updated},
          {"processes", processes}, {"unfinished", unfinished}, {"steps", steps},
          {"last_clean", clean}};
}

void Report::add_state(Json state) {
  require_known_format(state);
  Json process = summarise_process(state);
  const int number = state.at("attempt");
  Attempt attempt = attempts_.contains(number) ? attempts_[number] : Attempt{};
  const int64_t steps = state.at("steps");
  const double started = state.at("started");
  attempt.started = attempt.processes++ == 0 ? started : std::min(attempt.started, started);
  attempt.updated = std::max<double>(attempt.updated, state.at("updated"));
  attempt.steps = std::max(attempt.steps, steps);
  // A process that never steps, such as a data loader's worker, has no say in these.
  if (steps > 0) {
    attempt.unfinished += state.at("finished").get<bool>() ? 0 : 1;
    attempt.limit_clean(state.at("last_clean"));
  }
  const auto warnings = state.at("warnings").get<std::vector<std::string>>();
  Json totals = totals_;
  for (const auto& [name, counts] : state["counts"].items()) add_counts(totals[name], counts);

  totals_ = std::move(totals);
  processes_.push_back(std::move(process));
  attempts_[number] = attempt;
  for (const std::string& warning : warnings) {
    if (warnings_.size() < kMostWarnings || warnings_.contains(warning)) ++warnings_[warning];
  }
}

void Report::add_finding(Json finding) {
  require_known_format(finding);
  require_members(finding, &Json::is_string,
                  {"id", "verdict", "sensor", "op", "layer", "part", "host", "cause", "message"});
  require_members(finding, &Json::is_number_integer, {"attempt", "rank", "step"});
  require(finding.at("time").is_number() && finding.at("drill").is_boolean());
  require(finding.at("evidence").is_string() || finding.at("evidence").is_null());
  require_device(finding);
  const int64_t step = finding["step"];
  const int number = finding.at("attempt");
  Attempt attempt = attempts_.contains(number) ? attempts_[number] : Attempt{};
  // The state file of a process that was killed may be older than its findings.
  attempt.steps = std::max(attempt.steps, step);
  if (finding["verdict"] != "unrepeatable") attempt.limit_clean(finding.at("last_clean"));
  attempt.has_wrong_result |= is_wrong_result(finding);
  attempts_[number] = attempt;
  findings_.push_back(std::move(finding));
}

void Report::add_acknowledgement(Json record) {
  require_known_format(record);
  require_members(record, &Json::is_string, {"user", "note"});
  require(record.at("time").is_number());
  const auto ids = record.at("findings").get<std::vector<std::string>>();
  record.erase("findings");
  record.erase("format");
  for (const std::string& id : ids) acknowledgements_.emplace(id, record);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the reader calls all four alike.
void Report::add_checkpoints(Json record) {
  require_known_format(record);
  checkpoints_.add(record);
}

void Report::add_attempt(int number, bool marked) { attempts_[number].marked = marked; }

void Report::add_problem(std::string problem) {
  if (problems_.size() < kMostProblems) problems_.push_back(std::move(problem));
}

Json Report::take_findings() {
  std::vector<std::tuple<int, int64_t, double, size_t>> order;
  order.reserve(findings_.size());
  for (const Json& finding : findings_)
    order.emplace_back(finding["attempt"], finding["step"], finding["time"], order.size());
  std::ranges::sort(order);
  Json findings = Json::array();
  for (const auto& key : order) {
    Json& finding = findings_[std::get<3>(key)];
    const auto record = acknowledgements_.find(finding["id"]);
    finding["acknowledged"] = record == acknowledgements_.end() ? Json() : record->second;
    findings.push_back(std::move(finding));
  }
  return findings;
}

Json Report::list_processes() const {
  std::vector<Json> processes = processes_;
  std::ranges::stable_sort(processes, {}, [](const Json& process) {
    return std::pair{process["attempt"].get<int>(), process["rank"].get<int64_t>()};
  });
  for (Json& process : processes) {
    // A wrong result on one rank ends the others with a signal.
    if (process["state"] == "died" && process["on_sdc"] == "stop" &&
        attempts_.at(process["attempt"]).has_wrong_result) {
      process["state"] = "stopped";
    }
  }
  return Json(std::move(processes));
}

Json Report::list_problems() const {
  Json problems = problems_;
  for (const auto& [number, attempt] : attempts_) {
    if (attempt.marked && !attempt.has_wrong_result) {
      problems.insert(
          problems.begin(),
          concat("attempt ", number, " found a wrong result whose record cannot be read"));
    }
  }
  return problems;
}

Json Report::to_json() && {
  Json attempts = Json::array();
  for (const auto& [number, attempt] : attempts_) attempts.push_back(attempt.to_json(number));
  const Json latest = attempts.empty() ? Attempt{}.to_json(0) : attempts.back();
  // Ranks that cannot tell that they are one job are attempts that run side by side.
  Json clean = latest["last_clean"];
  for (const Json& other : attempts) {
    const Json& limit = other["last_clean"];
    const bool beside = other["updated"] > latest["started"] && other["steps"] > 0;
    if (beside && !clean.is_null() && (limit.is_null() || limit["step"] < clean["step"]))
      clean = limit;
  }

  Json report = {{"format", kFormat},
                 {"steps", latest["steps"]},
                 {"last_clean_step", clean.is_null() ? clean : clean["step"]},
                 {"last_clean", clean}};
  report.update(totals_);
  if (report.contains("cost")) add_share(report["cost"]);
  Json findings = take_findings();
  Json processes = list_processes();
  // An object copies its members when it grows, so the large ones go in last.
  report.update({{"checkpoint", checkpoints_.newest_before(findings, attempts)},
                 {"checkpoints", checkpoints_.count()},
                 {"status", nullptr},
                 {"blame", nullptr},
                 {"devices", nullptr},
                 {"findings", nullptr},
                 {"processes", nullptr},
                 {"attempts", attempts},
                 {"warnings", warnings_},
                 {"problems", list_problems()}});
  report["blame"] = assign_blame(findings, processes);
  report["devices"] = list_devices(findings, processes);
  report["findings"] = std::move(findings);
  report["processes"] = std::move(processes);
  report["status"] = status_of(report, {});
  return report;
}

}  // namespace aegis
