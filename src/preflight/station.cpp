#include "preflight/station.h"

#include <stdexcept>

#include "aegis/guard.h"
#include "aegis/preflight.h"
#include "core/text.h"

namespace aegis {
namespace {

/// Exercises read the whole output themselves, so flags need no evidence.
constexpr size_t kArenaBytes = kArenaPage;

Options with_drill(const Bench& bench) {
  Options options;
  options.inject = bench.inject;
  return options;
}

std::unique_ptr<Backend> start(Device device) {
  if (device.kind == DeviceKind::kCpu) return make_cpu_backend(kArenaBytes);
  if (built_with_cuda() && count_gpus() == 0)
    throw std::runtime_error("no GPU is visible, or its driver does not work");
  return make_cuda_backend(device.index, kArenaBytes);
}

}  // namespace

void validate(const Bench& bench) {
  if (bench.inject.empty()) return;
  const Drill drill = parse_drill(bench.inject);
  if (drill.site == "attention" || drill.site == "scores") return;
  if ((drill.site != "matmul" && drill.site != "store") || !drill.part.empty())
    throw std::invalid_argument(
        "bad drill: an offline test has only the sites matmul, store, attention and scores");
}

Station::Station(const Bench& bench)
    : bench_(bench),
      injector_(with_drill(bench)),
      backend_(start(bench.device)),
      mailbox_(backend_->outbox()) {
  if (on_gpu() || sched_getaffinity(0, sizeof affinity_, &affinity_) != 0) return;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &affinity_)) cores_.push_back(core);
  }
}

int Station::begin_run() {
  const int64_t run = runs_++;
  if (cores_.empty()) return -1;
  const int core = cores_[run % cores()];
  cpu_set_t one{};
  CPU_SET(core, &one);
  if (sched_setaffinity(0, sizeof one, &one) != 0) return -1;
  reached_.insert(core);
  return core;
}

void Station::unpin() {
  if (!cores_.empty()) sched_setaffinity(0, sizeof affinity_, &affinity_);
}

void Station::upload(const Matrices& to, const Matrices& from) {
  constexpr int64_t kPieceBytes = int64_t{1} << 20;
  std::pmr::vector<std::byte> staging(kPieceBytes, &backend_->shared_memory());
  for (int64_t done = 0; done < from.dense_bytes(); done += kPieceBytes) {
    const int64_t bytes = least(kPieceBytes, from.dense_bytes() - done);
    const auto row = [&](void* data) {
      return Matrices::dense(data, from.dtype, 1, 1, bytes / size_of(from.dtype));
    };
    memcpy(staging.data(), static_cast<std::byte*>(from.data) + done, bytes);
    backend_->copy(row(static_cast<std::byte*>(to.data) + done), row(staging.data()), stream());
    backend_->synchronize();
  }
}

Json Station::hardware() const {
  const DeviceIdentity& identity = backend_->identity();
  Json json = Json::object();
  for (const auto& [name, value] : {std::pair{"model", identity.model},
                                    {"uuid", identity.uuid},
                                    {"pci_bus_id", identity.pci_bus_id},
                                    {"serial", identity.serial},
                                    {"driver", identity.driver}}) {
    if (!value.empty()) json[name] = value;
  }
  if (on_gpu()) json["sms"] = identity.sms;
  return json;
}

}  // namespace aegis
