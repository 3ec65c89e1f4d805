// The governor on a GPU that is only a queue of clock readings.
#include "core/governor.h"

#include <gtest/gtest.h>

#include <vector>

namespace aegis {
namespace {

constexpr Device kQueuedDevice{DeviceKind::kCuda, 0};

class QueueBackend final : public Backend {
 public:
  /// The GPU runs all but the last `left` kernels.
  void work_off(size_t left) {
    for (; done_ + left < queue_.size(); ++done_) *queue_[done_] = done_ + 1;
  }
  [[nodiscard]] size_t launches() const { return queue_.size(); }

  void stamp(uint64_t* nanoseconds, Stream /*stream*/) override { queue_.push_back(nanoseconds); }
  bool capturing(Stream /*stream*/) override { return is_capturing; }
  std::pmr::memory_resource& shared_memory() override { return memory_; }

  [[nodiscard]] Device device() const override { return kQueuedDevice; }
  [[nodiscard]] const DeviceIdentity& identity() const override { return identity_; }
  [[nodiscard]] Outbox outbox() const override { return {}; }
  void fill(void* /*data*/, uint8_t /*byte*/, size_t /*bytes*/, Stream /*stream*/) override {}
  void copy(const Matrices& /*to*/, const Matrices& /*from*/, Stream /*stream*/) override {}
  void compare(const Matrices& /*a*/, const Matrices& /*b*/, uint32_t* /*differ*/,
               Stream /*stream*/) override {}
  void spoil(const Matrices& /*target*/, const Fault& /*fault*/, Stream /*stream*/) override {}
  void signal(uint32_t* /*done*/, Stream /*stream*/) override {}
  void download(void* /*to*/, const void* /*from*/, size_t /*bytes*/, Stream /*stream*/) override {}
  void synchronize() override { ADD_FAILURE() << "the governor waited for the GPU"; }

  bool is_capturing = false;

 private:
  std::pmr::monotonic_buffer_resource memory_;
  DeviceIdentity identity_;
  std::vector<uint64_t*> queue_;
  size_t done_ = 0;
};

class GovernorOnGpu : public ::testing::Test {
 protected:
  /// Unsampled operations, through which the GPU stays so many kernels behind.
  void run(int operations, size_t behind) {
    for (int i = 0; i < operations; ++i) {
      governor_.watch_queue(kQueuedDevice);
      gpu().work_off(behind);
      if (i % 50 == 0) governor_.tick();
    }
  }

  /// The share of the host's time in hooks that now counts against the budget.
  double charged_share() {
    constexpr double kSeconds = 100;
    const double before = governor_.to_json()["hooks"];
    HookTime::add(kSeconds);
    governor_.tick();
    return (governor_.to_json()["hooks"].get<double>() - before) / kSeconds;
  }

  QueueBackend& gpu() { return static_cast<QueueBackend&>(*devices_.get(kQueuedDevice)); }

 private:
  Host host_;
  Warnings warnings_;
  Devices devices_{[](Device /*device*/) { return std::make_unique<QueueBackend>(); }, warnings_};
  Governor governor_{0.004, devices_, host_};
};

TEST_F(GovernorOnGpu, LearnsWithoutAnyCheckWhetherTheHostHoldsItUp) {
  run(3000, 4);
  EXPECT_LT(charged_share(), 0.01);
  run(15000, 0);
  EXPECT_GT(charged_share(), 0.99);
  EXPECT_LT(gpu().launches(), 18000 / 40);
}

TEST_F(GovernorOnGpu, PutsNothingIntoAGraph) {
  gpu().is_capturing = true;
  run(200, 0);
  EXPECT_EQ(gpu().launches(), 0);
}

}  // namespace
}  // namespace aegis
