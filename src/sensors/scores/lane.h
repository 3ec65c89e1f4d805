// Runs the passes on one device and stream, with the tables that their checks need.
#pragma once

#include <memory_resource>
#include <vector>

#include "backend/devices.h"
#include "sensors/scores/judge.h"

namespace aegis::scores {

struct Lane {
  Backend& backend;
  Kernels& kernels;
  Host& host;
  Stream stream;

  /// Device memory.
  [[nodiscard]] std::shared_ptr<uint64_t> zeros(int64_t words) const;
  /// `ledger` has `Ledger::words` zeros, and `tables` has `table_words`. They are null if nothing
  /// is drawn.
  void forward(const Call& call, uint64_t* ledger) const;
  void backward(const Call& call, uint64_t* tables) const;
};

int64_t table_words(const Problem& problem);
Judgement judgement_of(const Ticket& ticket, Draw draw, uint64_t* ledger, uint64_t* tables);

/// The kernels of each device, made on first use.
class KernelSet {
 public:
  /// Starts back ends of its own, which keep no evidence.
  explicit KernelSet(std::shared_ptr<Host> host);
  KernelSet(Devices& devices, Host& host, Warnings& warnings)
      : devices_(devices), host_(host), warnings_(warnings) {}

  [[nodiscard]] Warnings& warnings() const { return warnings_; }
  [[nodiscard]] bool has(Device device) { return find(device) != nullptr; }
  /// On the calling thread's stream. Throws `std::invalid_argument` if the device has no kernels.
  Lane lane(Device device);

 private:
  struct Own {
    std::shared_ptr<Host> host;
    Warnings warnings;
    Devices devices{kArenaPage, warnings};
  };
  struct Entry {
    std::once_flag once;
    std::unique_ptr<Kernels> kernels;
  };

  Kernels* find(Device device);

  std::unique_ptr<Own> own_;
  Devices& devices_;
  Host& host_;
  Warnings& warnings_;
  std::array<Entry, Devices::kSlots> entries_;
};

/// Both passes of a dense call with every group drawn, and a copy of their tables for the host.
class Probe {
 public:
  enum class Copy : uint8_t { kWait, kEnqueue };

  /// With `kEnqueue`, the owner keeps the probe until the stream has got here.
  Probe(const Lane& lane, const Problem& problem, Copy copy);
  void run(const Lane& lane, const Strike& in_forward = {}, const Strike& in_backward = {},
           const Problem* original = nullptr);

  /// Merged over all groups. An identity whose sums are not finite is infinite.
  [[nodiscard]] Assessment assessment();
  /// The two passes' fingerprints of the last block of the last head.
  [[nodiscard]] uint64_t last_forward() const { return words_[Ledger::slots(ticket_.problem) - 1]; }
  [[nodiscard]] uint64_t last_backward() const {
    return words_[Ledger::words(ticket_.problem) + Ledger::slots(ticket_.problem) - 1];
  }

 private:
  Ticket ticket_;
  Copy copy_;
  /// The ledger, and then the tables.
  std::pmr::vector<uint64_t> words_;
};

/// One head group, dense and alone in device memory that starts as zeros.
class LoneGroup {
 public:
  /// Only the shapes of Q and K count.
  LoneGroup(const Lane& lane, const Matrices& q, const Matrices& k, const AttentionRule& rule);

  /// A lone head whose last block of queries starts at `first_query`.
  static LoneGroup for_block(const Lane& lane, Matrices q, const Matrices& k, int64_t first_query,
                             const AttentionRule& rule);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] Matrices view(int part) const { return problem_.view(part, problem_.group(0)); }

 private:
  Problem problem_;
  std::vector<std::shared_ptr<uint64_t>> memory_;
};

}  // namespace aegis::scores
