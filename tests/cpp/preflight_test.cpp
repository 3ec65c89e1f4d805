#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "backend/cpu/preflight/room.h"
#include "preflight/memory.h"

namespace aegis {
namespace {

namespace fs = std::filesystem;

class MemoryRoomTest : public ::testing::Test {
 protected:
  MemoryRoomTest() { write("proc/meminfo", "MemTotal:   1000 kB\nMemAvailable:   500 kB\n"); }
  ~MemoryRoomTest() override { fs::remove_all(root_); }

  void write(const char* name, const char* text) const {
    fs::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  fs::path root_ = fs::path(::testing::TempDir()) / ("room" + std::to_string(getpid()));
};

TEST_F(MemoryRoomTest, LeavesATenthOfWhatIsAvailable) {
  EXPECT_EQ(cpu::memory_room(root_).total, 1024000);
  EXPECT_EQ(cpu::memory_room(root_).available, 460800);
}

TEST_F(MemoryRoomTest, ObeysTheTightestCgroupAboveTheProcess) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "200000\n");
  write("sys/fs/cgroup/job/memory.current", "150000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 50000\n");
  EXPECT_EQ(cpu::memory_room(root_).total, 200000);
  EXPECT_EQ(cpu::memory_room(root_).available, 90000);
}

TEST_F(MemoryRoomTest, ObeysAContainersOlderCgroup) {
  write("proc/self/cgroup", "5:cpu:/memory\n4:memory:/hidden/from/here\n0::/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "100000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "120000\n");
  EXPECT_EQ(cpu::memory_room(root_).total, 100000);
  EXPECT_EQ(cpu::memory_room(root_).available, 0);
}

/// The CPU's kernels on a machine of one megabyte.
struct SmallMachine final : MemoryKernels {
  MemoryRoom room() override { return {1 << 20, available}; }
  std::shared_ptr<void> allocate(int64_t bytes) override { return cpu->allocate(taken = bytes); }
  MismatchLog sweep(const Sweep& sweep) override { return cpu->sweep(sweep); }

  std::unique_ptr<MemoryKernels> cpu = make_cpu_memory_kernels();
  int64_t available = 1 << 20;
  int64_t taken = 0;
};

TEST(MemoryTest, TakesThreeQuartersOrNothing) {
  const auto backend = make_cpu_backend(kArenaPage);
  SmallMachine machine;
  machine.available = 1 << 19;
  EXPECT_EQ(test_memory(*backend, machine, {}, {}).status, Status::kSkipped);
  EXPECT_EQ(machine.taken, 0);
  machine.available = 1 << 20;
  EXPECT_EQ(test_memory(*backend, machine, {}, {}).status, Status::kPassed);
  EXPECT_EQ(machine.taken, 3 << 18);
}

TEST(EccTest, FailsOnNewUncorrectableErrorsAndNeverPassesUnseen) {
  const EccCounters before{true, 5, 1};
  EXPECT_EQ(judge_ecc(before, EccCounters{true, 9, 1}).status, Status::kPassed);
  EXPECT_EQ(judge_ecc(before, EccCounters{true, 5, 2}).status, Status::kFailed);
  EXPECT_EQ(judge_ecc(before, EccCounters{true, 0, 0}).status, Status::kIncomplete);
  EXPECT_EQ(judge_ecc(before, std::nullopt).status, Status::kIncomplete);
  EXPECT_EQ(judge_ecc(EccCounters{}, EccCounters{}).status, Status::kSkipped);
  EXPECT_EQ(judge_ecc(std::nullopt, std::nullopt).status, Status::kSkipped);
}

}  // namespace
}  // namespace aegis
