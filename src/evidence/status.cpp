#include "evidence/status.h"

#include <strings.h>

#include <algorithm>
#include <iomanip>
#include <vector>

#include "core/text.h"
#include "evidence/wording.h"

namespace aegis {
namespace {

using Records = std::vector<const Json*>;

/// In the order in which they need attention.
enum class State : uint8_t {
  kWrong,
  kSoftware,
  kSuspect,
  kUnreadable,
  kDied,
  kUnchecked,
  kRunning,
  kFinished,
  kAbsent,
};

struct Meaning {
  const char* name;
  const char* label;
  Health health;
};

constexpr Meaning kMeanings[] = {
    {"wrong", "WRONG", Health::kWrongResult}, {"software", "SOFTWARE", Health::kWrongResult},
    {"suspect", "SUSPECT", Health::kUnknown}, {"unreadable", "UNKNOWN", Health::kUnknown},
    {"died", "UNKNOWN", Health::kUnknown},    {"unchecked", "UNKNOWN", Health::kUnknown},
    {"running", "OK", Health::kFine},         {"finished", "OK", Health::kFine},
    {"absent", "UNKNOWN", Health::kUnknown}};

Json status(State state, const std::string& summary, const std::string& next) {
  const Meaning& meaning = kMeanings[static_cast<int>(state)];
  std::string line = concat(meaning.label, ": ", summary);
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  return {{"code", meaning.health}, {"state", meaning.name}, {"line", line}, {"next", next}};
}

bool same_letters(const std::string& a, const std::string& b) {
  return strcasecmp(a.c_str(), b.c_str()) == 0;
}

/// Slurm knows a node by its short name, where the kernel may know the full one.
bool on_host(const Json& record, const std::string& asked) {
  if (asked.empty()) return true;
  const std::string host = text(record, "host");
  const auto shortened = [](const std::string& name) { return name.substr(0, name.find('.')); };
  return same_letters(host, asked) || same_letters(shortened(host), asked) ||
         same_letters(host, shortened(asked));
}

bool on_device(const Json& record, const std::string& asked) {
  const Json& hardware = record.at("hardware");
  return asked.empty() || text(record, "device") == asked ||
         std::ranges::any_of(std::array{"uuid", "pci_bus_id", "serial"}, [&](const char* name) {
           return same_letters(text(hardware, name), asked);
         });
}

bool process_in_scope(const Json& process, const Scope& scope) {
  const auto matches = [&](const Json& device) { return on_device(device, scope.device); };
  return on_host(process, scope.host) &&
         (scope.device.empty() || std::ranges::any_of(process.at("devices"), matches));
}

template <typename Keep>
Records select(const Json& records, Keep keep) {
  Records kept;
  for (const Json& record : records) {
    if (keep(record)) kept.push_back(&record);
  }
  return kept;
}

std::string name_checkpoint(const Json& checkpoint) {
  if (checkpoint.is_null()) return "";
  return concat(" The newest from before the finding is ",
                checkpoint.at("paths").front().get<std::string>(), ".");
}

/// `findings` are in order, so the first one says how far to roll back.
Json status_of_findings(const Json& report, const Records& findings) {
  const auto on_hardware = std::ranges::find_if(
      findings, [](const Json* finding) { return finding->at("blame") != "software"; });
  const Json& named = on_hardware != findings.end() ? **on_hardware : *findings.front();
  const State state = !is_wrong_result(named)           ? State::kSuspect
                      : named.at("blame") == "software" ? State::kSoftware
                                                        : State::kWrong;
  const Json& first = *findings.front();
  Json clean;
  for (const Json& attempt : report.at("attempts")) {
    if (attempt.at("attempt") == first.at("attempt")) clean = attempt.at("last_clean");
  }
  // node-problem-detector keeps 80 characters, so what names the device comes first.
  const std::string summary =
      concat(device_name(named), ": ", text(named, "verdict"), " at step ",
             to_text(named.at("step")), " of attempt ", to_text(named.at("attempt")),
             findings.size() > 1 ? concat(", and ", findings.size() - 1, " more") : "",
             state == State::kSoftware ? "; other devices fail there too" : "",
             "; last clean: ", describe_moment(clean));
  Json result =
      status(state, summary, advise(named, clean) + name_checkpoint(report.at("checkpoint")));
  result["finding"] = named.at("id");
  return result;
}

/// The processes of the latest attempt, and those that ran beside it: ranks that cannot tell that
/// they are one job each claim an attempt.
Records latest_job(Records processes, int64_t attempt) {
  double started = INFINITY;
  for (const Json* process : processes) {
    if (process->at("attempt") == attempt)
      started = std::min<double>(started, process->at("started"));
  }
  std::erase_if(processes, [&](const Json* process) {
    return process->at("attempt") != attempt && process->at("updated") < started;
  });
  return processes;
}

Json status_of_job(Records job, const std::string& remarks) {
  double seen = 0;
  double checked = 0;
  uint64_t unverified = 0;
  int64_t steps = 0;
  for (const Json* process : job) {
    seen += process->at("seen").get<double>();
    checked += process->at("checked").get<double>();
    unverified += process->at("unverified").get<uint64_t>();
    steps = std::max<int64_t>(steps, process->at("steps"));
  }
  // A process that never steps, such as a data loader's worker, is killed as a matter of course.
  std::erase_if(job, [&](const Json* process) { return steps > 0 && process->at("steps") == 0; });
  const auto first_in = [&](const char* state) {
    const auto found = std::ranges::find_if(
        job, [&](const Json* process) { return process->at("state") == state; });
    return found == job.end() ? nullptr : *found;
  };
  if (const Json* dead = first_in("died")) {
    return status(
        State::kDied,
        concat("rank ", to_text(dead->at("rank")), " on ", text(*dead, "host"),
               " died or hangs; last heard at ", describe_time(dead->at("updated")), remarks),
        "Nothing was found, but its last checks were never settled. Look in the job's "
        "log for why it ended.");
  }
  const bool running = first_in("running") != nullptr;
  if (checked == 0) {
    return status(
        State::kUnchecked,
        concat(running ? "running, but nothing is checked yet" : "nothing was checked", remarks),
        "This says nothing about the devices. Look for aegis-sdc's warnings in the job's "
        "log, or raise --budget.");
  }
  return status(
      running ? State::kRunning : State::kFinished,
      concat(running ? "running" : "finished", std::fixed, std::setprecision(0), ", nothing open; ",
             checked, " of ", seen, " calls checked in ", steps, steps == 1 ? " step" : " steps",
             remarks, unverified > 0 ? concat("; ", unverified, " flags never verified") : ""),
      unverified > 0 ? "Look for aegis-sdc's warnings in the job's log." : "No action is needed.");
}

/// Mentions the findings that do not count.
std::string remarks_on(const Records& findings) {
  const auto drills = std::ranges::count_if(findings, [](const Json* finding) {
    return finding->at("drill") == true && finding->at("verdict") != "unrepeatable";
  });
  const auto acknowledged = std::ranges::count_if(
      findings, [](const Json* finding) { return !finding->at("acknowledged").is_null(); });
  return concat(drills > 0 ? concat("; ", drills, " found in a drill") : "",
                acknowledged > 0 ? concat("; ", acknowledged, " acknowledged") : "");
}

}  // namespace

bool is_wrong_result(const Json& finding) {
  const Json& verdict = finding.at("verdict");
  return verdict == "corruption" || verdict == "reproducible";
}

Health health_of(const Json& finding) {
  if (finding.at("drill") == true || finding.at("verdict") == "unrepeatable") return Health::kFine;
  return is_wrong_result(finding) ? Health::kWrongResult : Health::kUnknown;
}

bool is_open(const Json& finding) {
  return health_of(finding) != Health::kFine && finding.at("acknowledged").is_null();
}

bool device_in_scope(const Json& record, const Scope& scope) {
  return on_host(record, scope.host) && on_device(record, scope.device);
}

Json status_of(const Json& report, const Scope& scope) {
  const Records findings = select(
      report.at("findings"), [&](const Json& finding) { return device_in_scope(finding, scope); });
  for (const Health health : {Health::kWrongResult, Health::kUnknown}) {
    Records open = findings;
    std::erase_if(open,
                  [&](const Json* one) { return !is_open(*one) || health_of(*one) != health; });
    if (!open.empty()) return status_of_findings(report, open);
  }
  // A record that cannot be read may be about any host.
  if (const Json& problems = report.at("problems"); !problems.empty())
    return unreadable_status(problems.front());

  const Records processes = select(report.at("processes"), [&](const Json& process) {
    return process_in_scope(process, scope);
  });
  const bool whole_run = scope.host.empty() && scope.device.empty();
  if (!whole_run && processes.empty()) {
    return status(State::kAbsent,
                  concat("nothing is recorded for ", trimmed(scope.host + " " + scope.device)),
                  "`aegis-sdc report --json` lists the hosts and devices of a run.");
  }
  const Json& attempts = report.at("attempts");
  const int64_t latest =
      attempts.empty() ? 0 : (whole_run ? attempts.back() : *processes.back()).value("attempt", 0);
  return status_of_job(latest_job(processes, latest), remarks_on(findings));
}

Json unreadable_status(const std::string& cause) {
  return status(State::kUnreadable, cause,
                "What cannot be read may hold a finding. Look for one in the job's log.");
}

bool outranks(const Json& a, const Json& b) {
  const auto rank = [](const Json& one) {
    return std::ranges::find(kMeanings, text(one, "state"), &Meaning::name);
  };
  return rank(a) < rank(b);
}

}  // namespace aegis
