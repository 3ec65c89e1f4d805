// Learns what one kind of work costs from timing some of it. It reads no clock.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace aegis {

/// The mean of the middle half of the latest values, which a pre-empted thread does not move.
class Typical {
 public:
  void add(double value);
  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] double value() const { return value_; }

 private:
  std::array<float, 32> latest_{};
  int64_t count_ = 0;
  double value_ = 0;
};

enum class Span : uint8_t {
  kExtra,        ///< Work beside the program's.
  kReplacement,  ///< An operation with its check, in the place of the program's kernel.
  kBaseline,     ///< The program's kernel, for comparison with that.
};

/// A replacement costs what it takes beyond the baseline. Clocks drift by more than that, so the
/// two are timed in pairs of neighbours.
class Durations {
 public:
  /// `sparse` is for devices on which timing is not free.
  explicit Durations(bool sparse) : sparse_(sparse) {}

  /// Whether to time this span.
  bool wants(Span span);
  /// Whether a baseline is so long overdue that the program's kernel should run just for it.
  bool demands_baseline();

  /// Takes the timings in the order in which they were wanted.
  void record(Span span, double seconds_per_work);
  /// Empty until something is known.
  [[nodiscard]] std::optional<double> price(Span span) const;

 private:
  bool sparse_;
  Typical extra_;
  int64_t extras_ = 0;

  Typical excess_;
  int64_t replacements_ = 0;
  int64_t next_pair_ = 0;
  int64_t pairs_begun_ = 0;
  std::optional<int64_t> last_unsampled_;
  /// A replacement has been timed, and its baseline has not.
  bool waiting_ = false;
  bool demanded_ = false;
  std::optional<double> unpaired_;
  double replacement_ = 0;
};

}  // namespace aegis
