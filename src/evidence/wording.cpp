#include "evidence/wording.h"

#include <algorithm>
#include <ctime>
#include <iomanip>

#include "core/text.h"

namespace aegis {
namespace {

std::string device(const Json& finding) {
  const Json& hardware = finding["hardware"];
  std::string words = concat(text(finding, "device"), " of ", text(finding, "host"), ", rank ",
                             finding["rank"].get<int>());
  for (const auto& [name, label] : {std::pair{"model", ""}, {"uuid", ""}, {"pci_bus_id", "PCI "}}) {
    if (hardware.contains(name)) words += concat(", ", label, text(hardware, name));
  }
  if (finding.contains("sm")) words += concat(", SM ", finding["sm"].get<int>());
  return words;
}

const char* advice(Verdict verdict, bool drill, bool tie = false) {
  if (drill && verdict != Verdict::kUnrepeatable) {
    return "This run was a drill with an injected fault, so leave the device in service.";
  }
  if (tie && verdict == Verdict::kCorruption) {
    return "Run preflight on both replicas' devices, and resume from a checkpoint saved no later "
           "than the last clean step.";
  }
  switch (verdict) {
    case Verdict::kCorruption:
      return "Take this device out of service, and resume from a checkpoint saved no later than "
             "the last clean step.";
    case Verdict::kReproducible:
      return "Resume on another device, from a checkpoint saved no later than the last clean step. "
             "If the same operation fails there too, a library is at fault and not the hardware.";
    case Verdict::kSuspect:
      return "Nothing is proven. Keep a checkpoint from before this step, and watch this device "
             "with --budget full.";
    default:
      return "This comes from the program and not from the hardware, so leave the device in "
             "service.";
  }
}

}  // namespace

std::string to_string(Verdict verdict) {
  constexpr const char* kNames[] = {"corruption", "reproducible", "suspect", "unrepeatable"};
  return kNames[static_cast<int>(verdict)];
}

std::string describe_place(const Json& finding) {
  const std::string layer = text(finding, "layer");
  return concat(layer.empty() ? "an unnamed layer" : layer, ", ", text(finding, "part"), " (",
                text(finding, "op"), ")");
}

std::string device_name(const Json& finding) {
  const std::string uuid = text(finding.at("hardware"), "uuid");
  return concat(text(finding, "host"), " ", uuid.empty() ? text(finding, "device") : uuid);
}

std::string describe_time(double wall_seconds) {
  constexpr double kYear9999 = 2.534e11;
  const auto seconds = static_cast<std::time_t>(std::clamp(wall_seconds, 0.0, kYear9999));
  std::tm utc{};
  gmtime_r(&seconds, &utc);
  return concat(std::put_time(&utc, "%F %T UTC"));
}

std::string describe_moment(const Json& moment) {
  if (moment.is_null()) return "none in this attempt";
  return concat("step ", to_text(moment.at("step")), " of attempt ", to_text(moment.at("attempt")),
                ", which ended at ", describe_time(moment.at("time")));
}

std::string advise(const Json& finding, const Json& last_clean) {
  const Json& blame = finding.at("blame");
  if (blame.is_null()) return advice(Verdict::kSuspect, false);
  const std::string action =
      blame == "device"             ? concat("Take ", device_name(finding), " out of service.")
      : finding.value("tie", false) ? concat("Keep jobs off ", device_name(finding),
                                             " and its replica until preflight or a "
                                             "run with three replicas tells them apart.")
      : blame == "software"
          ? "Leave the devices in service, and look at the libraries and the driver."
          : concat("Keep jobs off ", device_name(finding),
                   " until a replay on another device shows whether software is at fault.");
  return concat(action, " Resume from a checkpoint saved ",
                last_clean.is_null() ? "before this attempt began"
                                     : "no later than " + describe_moment(last_clean),
                ".");
}

std::string describe(Verdict verdict, const Json& finding, const std::filesystem::path& directory) {
  constexpr const char* kHeadlines[] = {"a wrong result", "a wrong result that repeats",
                                        "a strong signal that could not be settled",
                                        "the program does not repeat itself"};
  const bool drill = finding["drill"];
  std::string words =
      concat(to_string(verdict), " at step ", finding["step"].get<int64_t>(), ": ",
             kHeadlines[static_cast<int>(verdict)], drill ? " (drill)" : "",
             "\n  What:       ", text(finding, "cause"),
             "\n  Layer:      ", describe_place(finding), "\n  Device:     ", device(finding));
  if (verdict != Verdict::kUnrepeatable)
    words += "\n  Last clean: " + describe_moment(finding["last_clean"]);
  if (finding["evidence"].is_string())
    words += "\n  Evidence:   " + (directory / text(finding, "evidence")).string();
  return concat(words, "\n  Next:       ", advice(verdict, drill, finding.value("tie", false)));
}

}  // namespace aegis
