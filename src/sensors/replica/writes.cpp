#include "sensors/replica/writes.h"

#include <algorithm>

namespace aegis {

std::vector<Written> Writes::note(std::span<const Parameter> parameters, int64_t step) {
  if (records_.size() + updates_.size() > kMostRecords) *this = {};
  std::vector<Written> all;
  std::unordered_map<uint32_t, int64_t> fewest;
  for (const Parameter& parameter : parameters) {
    Record& record =
        records_.try_emplace(parameter.key, Record{step, parameter.version}).first->second;
    const Record before = record;
    record = {step, parameter.version, step - before.step, parameter.version - before.version};
    const bool usual =
        before.steps != 0 && record.count * before.steps == before.count * record.steps;
    all.push_back(usual ? Written::kAsUsual : Written::kUnusually);
    if (record.steps == 1 && parameter.gradient.data != nullptr) {
      int64_t& count = fewest.try_emplace(parameter.family, record.count).first->second;
      count = std::min(count, record.count);
    }
  }
  for (const auto& [family, count] : fewest) updates_[family] = count;

  for (size_t index = 0; index < all.size(); ++index) {
    const Record& record = records_.at(parameters[index].key);
    const auto update = updates_.find(parameters[index].family);
    if (all[index] == Written::kAsUsual && update != updates_.end() &&
        record.count > update->second * record.steps) {
      all[index] = Written::kByTheProgram;
    }
  }
  return all;
}

}  // namespace aegis
