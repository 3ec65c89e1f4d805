#include "evidence/blame.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/text.h"
#include "evidence/status.h"
#include "evidence/wording.h"

namespace aegis {
namespace {

/// Faulty devices are rare, so this many do not fail at one site by chance.
constexpr size_t kManyDevices = 3;
constexpr const char* kCounts[] = {"wrong",      "software",      "suspect",     "drills",
                                   "open_wrong", "open_software", "open_suspect"};

/// An index such as cuda:0 differs from job to job, so a GPU goes by its UUID.
std::string device_id(const Json& owner, const Json& device) {
  const std::string uuid = device.at("hardware").value("uuid", "");
  return uuid.empty() ? concat(owner.value("host", ""), "/", device.value("device", "")) : uuid;
}

/// What fails on its own: a GPU, or the cores under one rank.
std::string unit_id(const Json& owner, const Json& device) {
  return device_id(owner, device) + (device.at("device") == "cpu" ? to_text(owner.at("rank")) : "");
}

/// A drill has no say in the blame for a real finding.
std::string site_of(const Json& finding) {
  // Over many attempts, unrelated devices are bound to fail once each at the same busy site.
  const Json attempt = finding.at("verdict") == "corruption" ? finding.at("attempt") : Json();
  return to_text(Json::array({finding.at("drill"), finding.at("sensor"), finding.at("op"),
                              finding.at("layer"), finding.at("part"), attempt}));
}

struct Pattern {
  std::set<std::string> units;
  std::set<std::string> reproducible_units;
  std::map<int64_t, std::string> first_unit_by_step;
  bool shared_step = false;

  [[nodiscard]] bool points_to_software() const {
    return units.size() >= kManyDevices || reproducible_units.size() > 1 || shared_step;
  }
};

/// Whether another device of the finding's kind was checked in this run.
bool has_peer(const Json& finding, const std::map<std::string, std::set<std::string>>& by_model) {
  const auto peers = by_model.find(finding.at("hardware").value("model", ""));
  return peers != by_model.end() &&
         peers->second.size() > peers->second.count(unit_id(finding, finding));
}

Json conclude(const std::vector<const Json*>& wrong, const std::map<std::string, Pattern>& sites) {
  std::set<std::string> devices;
  std::map<std::string, const Json*> example;
  for (const Json* finding : wrong) {
    example.emplace(finding->at("blame"), finding);
    if (finding->at("blame") == "device") devices.insert(device_id(*finding, *finding));
  }
  std::string on = "nothing";
  std::string reason;
  const auto add = [&](const char* blame, const std::string& sentence) {
    if (reason.empty()) on = blame;
    reason += concat(reason.empty() ? "" : " ", sentence);
  };
  if (devices.size() == 1) {
    add("device", concat("The pattern points to one device: ", device_name(*example["device"]),
                         ". No other failed at the same place."));
  } else if (!devices.empty()) {
    add("device", concat("The pattern points to ", devices.size(),
                         " devices, each of which failed at places of its own."));
  }
  if (const Json* finding = example["software"]) {
    add("software", concat("The pattern points to software: ", describe_place(*finding),
                           " failed on ", sites.at(site_of(*finding)).units.size(),
                           finding->at("device") == "cpu" ? " ranks." : " devices."));
  }
  if (const Json* finding = example["unclear"]) {
    add("unclear",
        finding->value("tie", false)
            ? concat("One of two replicas is at fault for ", describe_place(*finding),
                     ": run preflight on both.")
            : concat("A device or software may be at fault for ", describe_place(*finding),
                     ": replay the evidence on a device that has not failed."));
  }
  return {{"on", on},
          {"devices", devices},
          {"drill", !wrong.empty() && wrong.front()->at("drill") == true},
          {"reason", wrong.empty() ? "No wrong result was found." : reason}};
}

Json worst_first(std::map<std::string, Json> rows) {
  std::vector<Json> sorted;
  sorted.reserve(rows.size());
  for (auto& row : rows) sorted.push_back(std::move(row.second));
  std::ranges::stable_sort(sorted, std::greater{}, [](const Json& row) {
    return std::tuple{row.value("runs_wrong", 0), row.value("wrong", 0), row.value("suspect", 0),
                      row.value("software", 0), row.value("drills", 0)};
  });
  return sorted;
}

void add_to(Json& count, int64_t amount) { count = count.get<int64_t>() + amount; }

}  // namespace

Json list_devices(const Json& findings, const Json& processes) {
  std::map<std::string, Json> rows;
  const auto row_of = [&](const Json& owner, const Json& device) -> Json& {
    const std::string id = device_id(owner, device);
    Json& row = rows[id];
    if (row.is_null()) {
      row = {{"id", id},
             {"host", owner.at("host")},
             {"device", device.at("device")},
             {"hardware", device.at("hardware")},
             {"checked", 0.0}};
      for (const char* name : kCounts) row[name] = 0;
    }
    return row;
  };
  for (const Json& process : processes) {
    for (const Json& device : process.at("devices")) {
      Json& checked = row_of(process, device)["checked"];
      checked = checked.get<double>() + process.at("checked").get<double>();
    }
  }
  for (const Json& finding : findings) {
    if (finding.at("verdict") == "unrepeatable") continue;
    Json& row = row_of(finding, finding);
    const std::string kind = !is_wrong_result(finding)           ? "suspect"
                             : finding.at("blame") == "software" ? "software"
                                                                 : "wrong";
    add_to(row[finding.at("drill") == true ? "drills" : kind], 1);
    if (is_open(finding)) add_to(row["open_" + kind], 1);
  }
  return worst_first(std::move(rows));
}

Json merge_devices(const std::vector<Json>& runs) {
  std::map<std::string, Json> rows;
  for (const Json& devices : runs) {
    for (const Json& device : devices) {
      const auto [entry, is_new] = rows.emplace(device.at("id"), device);
      Json& row = entry->second;
      if (is_new) {
        row.update({{"hosts", Json::array()}, {"runs", 0}, {"runs_wrong", 0}});
      } else {
        for (const char* name : kCounts) add_to(row[name], device.at(name));
        row["checked"] = row["checked"].get<double>() + device.at("checked").get<double>();
      }
      Json& hosts = row["hosts"];
      if (std::find(hosts.begin(), hosts.end(), device.at("host")) == hosts.end())
        hosts.push_back(device.at("host"));
      add_to(row["runs"], 1);
      add_to(row["runs_wrong"], device.at("wrong") > 0 ? 1 : 0);
      const bool repeat = row["runs_wrong"] > 1;
      row["repeat_offender"] = repeat;
    }
  }
  return worst_first(std::move(rows));
}

Json assign_blame(Json& findings, const Json& processes) {
  std::map<std::string, Pattern> sites;
  for (const Json& finding : findings) {
    if (!is_wrong_result(finding)) continue;
    Pattern& pattern = sites[site_of(finding)];
    const std::string unit = unit_id(finding, finding);
    // Two replicas that differ are both named, for the fault of one.
    if (finding.value("tie", false)) continue;
    pattern.units.insert(unit);
    const auto first = pattern.first_unit_by_step.emplace(finding.at("step"), unit).first;
    pattern.shared_step |= first->second != unit;
    if (finding.at("verdict") == "reproducible") pattern.reproducible_units.insert(unit);
  }
  std::map<std::string, std::set<std::string>> by_model;
  for (const Json& process : processes) {
    if (process.at("checked") == 0) continue;
    for (const Json& device : process.at("devices"))
      by_model[device.at("hardware").value("model", "")].insert(unit_id(process, device));
  }

  std::vector<const Json*> real;
  std::vector<const Json*> drills;
  for (Json& finding : findings) {
    finding["blame"] = nullptr;
    if (!is_wrong_result(finding)) continue;
    const Pattern& pattern = sites.at(site_of(finding));
    // A fault that repeats looks like a kernel's bug until another device gets the site right.
    const bool alone = pattern.units.size() == 1 && !finding.value("tie", false) &&
                       (finding["verdict"] == "corruption" || has_peer(finding, by_model));
    finding["blame"] = pattern.points_to_software() ? "software" : alone ? "device" : "unclear";
    (finding["drill"] == true ? drills : real).push_back(&finding);
  }
  return conclude(real.empty() ? drills : real, sites);
}

}  // namespace aegis
