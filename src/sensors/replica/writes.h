// Tells the program's writes to a parameter from the optimizer's, by its version counter alone.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "aegis/ranks.h"

namespace aegis {

enum class Written : uint8_t {
  kAsUsual,
  kUnusually,  ///< At another rate than before, or at one that is not known yet.
  /// More often than the optimizer writes its family. Such writes may depend on a rank's data, and
  /// change nothing until the day they do, as an embedding's `max_norm`.
  kByTheProgram,
};

class Writes {
 public:
  /// How each has been written since it was last shown.
  std::vector<Written> note(std::span<const Parameter> parameters, int64_t step);

 private:
  static constexpr size_t kMostRecords = 1 << 16;

  struct Record {
    int64_t step = 0;
    int64_t version = 0;
    /// Since the look before.
    int64_t steps = 0;
    int64_t count = 0;
  };

  std::unordered_map<uint64_t, Record> records_;
  /// By family: the writes in one update.
  std::unordered_map<uint32_t, int64_t> updates_;
};

}  // namespace aegis
