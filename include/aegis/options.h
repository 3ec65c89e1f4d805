#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "aegis/tensor.h"

namespace aegis {

enum class OnSdc : uint8_t { kStop, kReport };

/// The exit code of a job that was stopped for a wrong result, as in Megatron-LM.
inline constexpr int kStopExitCode = 17;
/// The time after which the `on_finding` command is killed.
inline constexpr int kHookSeconds = 60;

struct Options {
  static constexpr double kDefaultBudget = 0.004;

  /// The run directory. A restart appends to it.
  std::filesystem::path out = "aegis-sdc-out";
  /// Share of step time that checks may take. Empty checks everything.
  std::optional<double> budget = kDefaultBudget;
  OnSdc on_sdc = OnSdc::kStop;
  /// Says that the program calls `Guard::verify` before it applies each step, and so cannot wait
  /// for later steps to explain a mismatch.
  bool gate = false;
  /// A fault drill, such as "site=matmul,step=5,value=add:0.01". Empty for none.
  std::string inject;
  /// A shell command to run on a finding, which it gets in variables (docs/monitoring.md). Closing
  /// the guard waits for it. Empty for none.
  std::string on_finding;
  /// Room for the evidence of unsettled flags, per device, in host memory.
  size_t arena_bytes = size_t{256} << 20;

  int rank = 0;
  /// From `claim_attempt`, when several processes are one job. Empty claims a new one.
  std::optional<int> attempt;
  /// Versions of the surrounding software, stored with the run and its evidence.
  std::map<std::string, std::string> software;
};

/// Reads "0.4%" or "full". These three throw `std::invalid_argument`, naming the cause.
AEGIS_API std::optional<double> parse_budget(std::string_view text);
AEGIS_API OnSdc parse_on_sdc(std::string_view text);
AEGIS_API void validate(const Options& options);

}  // namespace aegis
