#include "backend/backend.h"

#include <omp.h>
#include <sys/mman.h>

#include <atomic>
#include <fstream>
#include <system_error>

#include "backend/cpu/parallel.h"
#include "core/clock.h"
#include "core/text.h"

namespace aegis {
namespace {

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name"))
      return std::string(trimmed(std::string_view(line).substr(line.find(':') + 1)));
  }
  return {};
}

/// Visits the start of each row of two views of one shape, along the first one's memory order.
template <typename Visit>
void for_each_row(Matrices x, Matrices y, const Visit& visit) {
  if (x.row_stride == 1 && x.col_stride != 1) {
    x = x.transposed();
    y = y.transposed();
  }
  cpu::parallel_for(x.batch * x.rows, x.size(), [&](int64_t index) {
    const Position start{index / x.rows, index % x.rows, 0};
    visit(x.part(start, 1, 1, x.cols), y.part(start, 1, 1, x.cols));
  });
}

class CpuBackend final : public Backend {
 public:
  /// The arena's pages take memory only once they are written.
  explicit CpuBackend(size_t arena_bytes)
      : arena_bytes_(arena_bytes),
        arena_(mmap(nullptr, arena_bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (arena_ == MAP_FAILED)
      throw std::system_error(errno, std::generic_category(), "no memory for the arena");
    identity_.model = processor_name();
  }
  ~CpuBackend() override { munmap(arena_, arena_bytes_); }

  [[nodiscard]] Device device() const override { return {}; }
  [[nodiscard]] const DeviceIdentity& identity() const override { return identity_; }
  [[nodiscard]] Outbox outbox() const override {
    return {words_.get(), memory_.get(), static_cast<std::byte*>(arena_),
            arena_bytes_ / kArenaPage};
  }
  std::pmr::memory_resource& shared_memory() override { return *std::pmr::new_delete_resource(); }
  [[nodiscard]] uint64_t thread_mode() const override {
    return hash_of(omp_get_max_threads(), cpu::Subnormals::flushed());
  }
  bool capturing(Stream /*stream*/) override { return false; }

  void fill(void* data, uint8_t byte, size_t bytes, Stream /*stream*/) override {
    memset(data, byte, bytes);
  }

  void copy(const Matrices& to, const Matrices& from, Stream /*stream*/) override {
    for_each_row(to, from, [](const Matrices& target, const Matrices& source) {
      if (target.col_stride == 1 && source.col_stride == 1) {
        memcpy(target.data, source.data, target.dense_bytes());
      } else {
        for_each_position(target, [&](Position at) {
          store_bits(target.address(at), target.dtype, source.bits(at));
        });
      }
    });
  }

  void compare(const Matrices& a, const Matrices& b, uint32_t* differ, Stream /*stream*/) override {
    for_each_row(a, b, [&](const Matrices& x, const Matrices& y) {
      bool same = true;
      if (x.col_stride == 1 && y.col_stride == 1) {
        same = memcmp(x.data, y.data, x.dense_bytes()) == 0;
      } else {
        for_each_position(x, [&](Position at) { same &= x.bits(at) == y.bits(at); });
      }
      if (!same) Outbox::publish(differ, 1U);
    });
  }

  void spoil(const Matrices& target, const Fault& fault, Stream /*stream*/) override {
    for_each_position(target, [&](Position at) { fault.spoil(target, {}, at); });
  }

  void signal(uint32_t* done, Stream /*stream*/) override { Outbox::publish(done, 1U); }
  void stamp(uint64_t* nanoseconds, Stream /*stream*/) override {
    Outbox::publish(nanoseconds, steady_nanoseconds());
  }
  void download(void* to, const void* from, size_t bytes, Stream /*stream*/) override {
    memcpy(to, from, bytes);
  }
  void synchronize() override {}

 private:
  size_t arena_bytes_;
  void* arena_;
  DeviceIdentity identity_;
  std::unique_ptr<OutboxWords> words_ = std::make_unique<OutboxWords>();
  std::unique_ptr<MailboxMemory> memory_ = std::make_unique<MailboxMemory>();
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(size_t arena_bytes) {
  return std::make_unique<CpuBackend>(arena_bytes);
}

}  // namespace aegis
