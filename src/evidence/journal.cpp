#include "evidence/journal.h"

#include <unistd.h>

#include "core/clock.h"
#include "core/coverage.h"
#include "core/text.h"
#include "evidence/liveness.h"
#include "evidence/wording.h"
#include "evidence/workers.h"

namespace aegis {

Json to_json(const DeviceIdentity& identity) {
  Json json = Json::object();
  for (const auto& [name, value] : {std::pair{"model", identity.model},
                                    {"uuid", identity.uuid},
                                    {"pci_bus_id", identity.pci_bus_id},
                                    {"serial", identity.serial},
                                    {"driver", identity.driver}}) {
    if (!value.empty()) json[name] = value;
  }
  return json;
}

Journal::Journal(const Options& options, Warnings& warnings)
    : options_(options),
      warnings_(warnings),
      started_(wall_seconds()),
      hook_(options.on_finding, warnings),
      files_(options.out, options.attempt, options.rank) {
  start_counting_workers();
}

void Journal::step_ended(int64_t step) {
  const std::scoped_lock lock(mutex_);
  for (; steps_ <= step; ++steps_) step_ends_.push_back(wall_seconds());
  while (step_ends_.size() > kStepsRemembered) step_ends_.pop_front();
}

void Journal::settled_through(int64_t step) {
  const std::scoped_lock lock(mutex_);
  settled_ = std::max(settled_, step);
}

Json Journal::last_clean_before(int64_t step) const {
  if (doubted_step_ && *doubted_step_ <= step) return clean_before_doubt_;
  const int64_t clean = std::min(step, steps_) - 1;
  if (clean < 0) return nullptr;
  // A step too old to be remembered gets a time that is too early, which is the safe side.
  const int64_t index = clean - (steps_ - std::ssize(step_ends_));
  return {{"attempt", files_.attempt()},
          {"step", clean},
          {"time", index >= 0 ? step_ends_[index] : started_}};
}

Json Journal::identity() const {
  return {{"format", kFormat},     {"attempt", files_.attempt()},
          {"rank", options_.rank}, {"host", files_.host()},
          {"pid", getpid()},       {"process", files_.name()}};
}

template <typename Write>
void Journal::try_to_store(Write write) {
  try {
    write();
  } catch (const std::system_error& error) {
    warnings_.warn("the run directory is incomplete", error.what());
  }
}

Json Journal::store_evidence(Bundle& bundle, const Json& finding) {
  if (bundles_ == kMostBundles || bundle_bytes_ + bundle.bytes() > kMostBundleBytes) return nullptr;
  ++bundles_;
  bundle_bytes_ += bundle.bytes();
  bundle.description.update({{"format", kFormat},
                             {"finding", finding},
                             {"version", AEGIS_VERSION},
                             {"software", options_.software}});
  Json path;
  try_to_store([&] { path = files_.add_bundle(bundle).string(); });
  return path;
}

void Journal::store_findings() {
  try_to_store([&] {
    for (; !unstored_.empty(); unstored_.pop_front()) files_.append_finding(unstored_.front());
  });
}

void Journal::mark_wrong_result() {
  try_to_store([&] {
    files_.mark_wrong_result();
    marked_ = true;
  });
}

void Journal::record(Case found, const Context& context) {
  const SiteKey& site = found.site->key;
  Json finding = {{"verdict", to_string(found.verdict)},
                  {"sensor", to_string(site.sensor)},
                  {"op", found.op},
                  {"step", found.step},
                  {"layer", context.layer},
                  {"part", site.part},
                  {"device", to_string(site.device)},
                  {"hardware", to_json(context.identity)},
                  {"time", wall_seconds()},
                  {"drill", context.drill},
                  {"cause", found.cause}};
  finding.update(identity());
  finding.update(found.details);

  const std::scoped_lock files_lock(files_mutex_);
  size_t earlier = 0;
  {
    const std::scoped_lock lock(mutex_);
    if (found.verdict != Verdict::kUnrepeatable && found.step < doubted_step_.value_or(INT64_MAX)) {
      clean_before_doubt_ = last_clean_before(found.step);
      doubted_step_ = found.step;
    }
    finding["last_clean"] =
        last_clean_before(std::min(found.step, context.pending_step.value_or(INT64_MAX)));
    earlier = findings_.size();
    // Each corruption is an event of its own; the other verdicts describe a site.
    const bool repeat = found.verdict != Verdict::kCorruption &&
                        !reported_.emplace(found.site->id, found.verdict).second;
    const bool first_wrong = is_wrong_result(found.verdict) && !wrong_;
    if (repeat || (earlier >= kMostFindings && !first_wrong)) {
      ++unlisted_;
      return;
    }
  }

  finding["id"] = concat(files_.name(), "-", earlier);
  finding["evidence"] = found.bundle ? store_evidence(*found.bundle, finding) : Json();
  const std::string message = describe(found.verdict, finding, files_.directory());
  finding["message"] = message;
  unstored_.push_back(finding);
  store_findings();
  if (earlier < kMostPrinted || (is_wrong_result(found.verdict) && !wrong_)) print(message);
  // Before the marker, on which a launcher ends the job.
  hook_.start(finding, files_.directory());
  {
    const std::scoped_lock lock(mutex_);
    findings_.push_back({found.verdict, to_string(site.sensor), found.op, context.layer, found.step,
                         site.device, message, to_text(finding)});
  }
  if (is_wrong_result(found.verdict) && !wrong_) {
    mark_wrong_result();
    wrong_ = true;
  }
}

std::vector<Finding> Journal::findings() const {
  const std::scoped_lock lock(mutex_);
  return findings_;
}

Json Journal::state(Json counts, const Json& extra) const {
  const std::scoped_lock lock(mutex_);
  counts.update({{"dismissed", dismissed_.load()},
                 {"unsettled", unsettled_.load()},
                 {"unlisted", unlisted_}});
  if (const int64_t workers = surplus_workers(); workers > 0)
    counts["unrecorded_workers"] = workers;
  Json state = identity();
  state.update({{"version", AEGIS_VERSION},
                {"software", options_.software},
                {"pid_space", pid_space()},
                {"started", started_},
                {"updated", wall_seconds()},
                {"steps", steps_},
                {"last_clean", last_clean_before(settled_ + 1)},
                {"counts", std::move(counts)},
                {"warnings", warnings_.all()}});
  state.update(extra);
  return state;
}

void Journal::write_state(const Json& state) {
  if (is_surplus_worker() && state.at("steps") == 0 && findings().empty()) return;
  const std::scoped_lock lock(files_mutex_);
  store_findings();
  if (wrong_ && !marked_) mark_wrong_result();
  // A state that says "finished" beside a missing finding would read as a clean run.
  if (unstored_.empty()) try_to_store([&] { files_.write_state(state); });
}

}  // namespace aegis
