#include "graphs/drills.h"

namespace aegis {
namespace {

Aim::When when_of(const Drill& drill) {
  if (drill.always) return Aim::When::kAlways;
  return drill.rate ? Aim::When::kByChance : Aim::When::kOnce;
}

}  // namespace

void GraphDrills::close() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [kind, entry] : kinds_) Outbox::publish(&entry.cell->closed, 1U);
}

const Drill* GraphDrills::due(std::string_view part, GraphKernels& kernels, Stream stream) {
  const Drill* drill = session_.injector().hand_over(part);
  if (drill == nullptr) return nullptr;
  const uint64_t capture = kernels.capture_id(stream);
  const std::scoped_lock lock(mutex_);
  const bool is_first = std::exchange(armed_capture_, capture) != capture;
  return kinds_.size() < kMostKinds && (is_first || when_of(*drill) != Aim::When::kOnce) ? drill
                                                                                         : nullptr;
}

DrillCell* GraphDrills::cell_for(uint64_t kind, Backend& backend) {
  const std::optional<Fault> stuck = session_.injector().stuck(kind);
  const std::scoped_lock lock(mutex_);
  if (const auto known = kinds_.find(kind); known != kinds_.end()) return known->second.cell;
  auto* cell = std::pmr::polymorphic_allocator<>(&backend.shared_memory()).new_object<DrillCell>();
  cell->stuck = stuck.has_value();
  cell->fault = stuck.value_or(Fault{});
  kinds_[kind].cell = cell;
  return cell;
}

std::shared_ptr<Fault> GraphDrills::arm(const Drill& drill, const Target& target, Backend& backend,
                                        GraphKernels& kernels, Stream stream,
                                        DeviceExtent written) {
  auto armed =
      std::static_pointer_cast<Fault>(session_.host().allocate(backend.device(), sizeof(Fault)));
  const Aim::When when = when_of(drill);
  Aim aim{.fault = drill.fault,
          .random_bits = drill.random_bits,
          .when = when,
          .rate = drill.rate.value_or(0),
          .first_step = drill.step.value_or(0),
          .seed = hash_of(drill.seed, target.kind),
          .clean = target.clean,
          .written = written,
          .dtype = target.dtype,
          .cell = cell_for(when == Aim::When::kOnce ? 0 : target.kind, backend),
          .armed = armed.get()};
  aim.fault.stage = target.stage;
  aim.fault.previous = target.previous;
  if (!target.previous.present()) {
    const Matrices& clean = target.clean;
    aim.fault.previous = Matrices::dense(nullptr, clean.dtype, clean.batch, clean.rows, clean.cols);
    if (aim.fault.effect == Fault::Effect::kUnwritten) aim.fault.effect = Fault::Effect::kSet;
  }
  kernels.aim(aim, session_.step(), stream);
  return armed;
}

void GraphDrills::tally() {
  const std::scoped_lock lock(mutex_);
  for (auto& [kind, entry] : kinds_) {
    const int64_t fired = Outbox::load(&entry.cell->fired);
    if (fired == entry.counted) continue;
    session_.injector().count_fired(kind, entry.cell->fault,
                                    fired - std::exchange(entry.counted, fired));
  }
}

}  // namespace aegis
