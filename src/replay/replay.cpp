#include "aegis/replay.h"

#include "core/text.h"
#include "evidence/files.h"
#include "sensors/attention/replay.h"
#include "sensors/matmul/replay.h"
#include "sensors/scores/replay.h"

namespace aegis {
namespace {

namespace fs = std::filesystem;

const Replayer* replayer_for(const Json& finding) {
  static const std::pair<const char*, const Replayer*> kReplayers[] = {
      {"matmul", &kMatmulReplayer},
      {"attention", &kAttentionReplayer},
      {"scores", &kScoresReplayer}};
  for (const auto& [sensor, replayer] : kReplayers) {
    if (finding.value("sensor", Json()) == sensor) return replayer;
  }
  return nullptr;
}

/// Reads as much as it can into `report`, and hands a sound bundle to `use`.
template <typename Use>
void open_bundle(const fs::path& folder, Json& report, const Use& use) {
  try {
    StoredBundle bundle(folder);
    for (const char* key : {"finding", "software"}) {
      if (const Json value = bundle.description.value(key, Json()); value.is_object())
        report[key] = value;
    }
    bundle.read_tensors();
    if (!report.contains("finding")) throw BadBundle("case.json holds no finding");
    for (const auto& [name, tensor] : bundle.tensors) {
      report["tensors"][name] = {{"dtype", to_string(tensor.dtype)},
                                 {"shape", {tensor.batch, tensor.rows, tensor.cols}}};
    }
    const Replayer* replayer = replayer_for(report["finding"]);
    if (replayer == nullptr) return;
    report["saved"] = replayer->show(bundle);
    report["replayable"] = true;
    use(bundle, *replayer);
  } catch (const BadBundle& error) {
    report["problem"] = error.what();
  } catch (const Json::exception& error) {
    report["problem"] = concat("case.json is damaged: ", error.what());
  }
}

Json new_report(const fs::path& folder) {
  return {{"format", kFormat}, {"bundle", folder.string()}, {"replayable", false}};
}

TestResult not_replayed(const Json& report) {
  if (report.contains("problem"))
    return {Status::kSkipped, "the bundle cannot be used: " + report["problem"].get<std::string>()};
  return {Status::kSkipped,
          "this sensor's bundles cannot be run again; `aegis-sdc preflight` tests the device"};
}

}  // namespace

std::string describe_bundle(const fs::path& bundle) {
  Json report = new_report(bundle);
  open_bundle(bundle, report, [](const StoredBundle&, const Replayer&) {});
  if (report["replayable"] == false) report.update(not_replayed(report).to_json());
  return to_text(report);
}

std::string replay_bundle(const fs::path& bundle, const Bench& bench,
                          const ReplayOptions& options) {
  validate(bench);
  Json report = new_report(bundle);
  std::optional<TestResult> result;
  open_bundle(bundle, report, [&](const StoredBundle& stored, const Replayer& replayer) {
    report["device"] = to_string(bench.device);
    std::optional<Station> station;
    try {
      station.emplace(bench);
    } catch (const std::exception& error) {
      result = {Status::kSkipped, error.what()};
      return;
    }
    report["hardware"] = station->hardware();
    try {
      result = replayer.run(stored, *station, options);
    } catch (const std::exception& error) {
      result = {Status::kIncomplete, error.what()};
    }
    if (!bench.inject.empty()) report["injected"] = station->injector().fired();
  });
  report.update((result ? *result : not_replayed(report)).to_json());
  return to_text(report);
}

}  // namespace aegis
