#include "core/coverage.h"

namespace aegis {

std::string to_string(SensorId sensor) {
  constexpr const char* kNames[kSensors] = {"matmul", "attention", "recompute",
                                            "scores", "replica",   "outlier"};
  return kNames[static_cast<int>(sensor)];
}

void Coverage::Row::count(Counts& counts, std::string_view name, double work, int64_t times) {
  auto entry = counts.find(name);
  if (entry == counts.end()) entry = counts.emplace(name, 0).first;
  entry->second += times;
  seen += times;
  work_seen += work * static_cast<double>(times);
}

void Coverage::checked(SensorId sensor, std::string_view route, double work, int64_t blocks,
                       int64_t times) {
  const std::scoped_lock lock(mutex_);
  Row& row = rows_[static_cast<int>(sensor)];
  row.count(row.routes, route, work, times);
  row.checked += times;
  row.work_checked += work * static_cast<double>(times);
  row.blocks += blocks * times;
}

void Coverage::unchecked(SensorId sensor, std::string_view reason, double work, int64_t times) {
  const std::scoped_lock lock(mutex_);
  Row& row = rows_[static_cast<int>(sensor)];
  row.count(row.reasons, reason, work, times);
}

Json Coverage::to_json() const {
  const std::scoped_lock lock(mutex_);
  Json json = Json::object();
  for (int sensor = 0; sensor < kSensors; ++sensor) {
    const Row& row = rows_[sensor];
    if (row.seen == 0) continue;
    json[to_string(static_cast<SensorId>(sensor))] = {
        {"seen", row.seen},           {"checked", row.checked},
        {"work_seen", row.work_seen}, {"work_checked", row.work_checked},
        {"blocks", row.blocks},       {"routes", row.routes},
        {"unchecked", row.reasons}};
  }
  return json;
}

}  // namespace aegis
