#include "inject/injector.h"

#include <utility>
#include <vector>

#include "inject/placing.h"

namespace aegis {
namespace {

/// A copy in host memory, with the same strides.
class Download {
 public:
  Download(const Matrices& source, Backend& backend, Stream stream) : view_(source) {
    if (!source.present() || backend.device().kind == DeviceKind::kCpu) return;
    const auto* last = static_cast<std::byte*>(source.address(source.position(source.size() - 1)));
    bytes_.resize(last - static_cast<std::byte*>(source.data) + size_of(source.dtype));
    backend.download(bytes_.data(), source.data, bytes_.size(), stream);
    view_.data = bytes_.data();
  }

  [[nodiscard]] const Matrices& view() const { return view_; }

 private:
  Matrices view_;
  std::vector<std::byte> bytes_;
};

double rms_of(const Matrices& matrices) {
  long double energy = 0;
  int64_t count = 0;
  for_each_position(matrices, [&](Position at) {
    const long double value = matrices.value(at);
    if (!std::isfinite(value)) return;
    energy += value * value;
    ++count;
  });
  return count == 0 ? 0 : static_cast<double>(std::sqrt(energy / count));
}

/// Anchors the fault at the first element, from a random one on, that it changes.
bool place(Fault& fault, const Matrices& clean, DType dtype, uint64_t draw) {
  for (int64_t attempt = 0; attempt < clean.size(); ++attempt) {
    if (try_place(fault, clean, dtype, draw, attempt)) return true;
  }
  return false;
}

}  // namespace

Injector::Injector(const Options& options) {
  if (options.inject.empty()) return;
  drill_ = parse_drill(options.inject);
  if (drill_->rank && *drill_->rank != options.rank) drill_.reset();
}

std::optional<Shot> Injector::due(std::string_view part, int64_t step) {
  if (!drill_ || (!drill_->part.empty() && drill_->part != part)) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const int64_t operation = operations_++;
  if (step < drill_->step.value_or(0)) return std::nullopt;
  const Shot shot{hash_of(drill_->seed, step, operation)};
  if (drill_->always) return shot;
  if (drill_->rate) return uniform(shot.draw) < *drill_->rate ? std::optional(shot) : std::nullopt;
  if (handed_over_) return std::nullopt;
  const auto drawn = static_cast<int64_t>(uniform(hash_of(drill_->seed)) *
                                          static_cast<double>(operations_per_step_));
  return step == drill_->step && fired_ == 0 && operation >= drawn ? std::optional(shot)
                                                                   : std::nullopt;
}

std::optional<Fault> Injector::aim(Shot shot, const Target& target, Backend& backend,
                                   Stream stream) {
  if (!drill_ || target.clean.size() == 0) return std::nullopt;
  const Matrices& clean = target.clean;
  const Matrices shape = Matrices::dense(nullptr, clean.dtype, clean.batch, clean.rows, clean.cols);
  std::optional<Fault> fault = stuck(target.kind);
  if (!fault) {
    fault = drill_->fault;
    fault->stage = target.stage;
    if (fault->effect == Fault::Effect::kUnwritten && !target.previous.present())
      fault->effect = Fault::Effect::kSet;
    const Download values(clean, backend, stream);
    const Download previous(fault->effect == Fault::Effect::kUnwritten ? target.previous : shape,
                            backend, stream);
    fault->previous = previous.view();
    if (drill_->random_bits > 0) fault->mask = random_mask(drill_->random_bits, shot.draw);
    if (fault->effect == Fault::Effect::kAdd) fault->amount *= rms_of(values.view());
    if (!place(*fault, values.view(), target.dtype, shot.draw)) return std::nullopt;
    fault->previous = shape;
  }
  const std::scoped_lock lock(mutex_);
  if (!drill_->always && !drill_->rate && fired_ > 0) return std::nullopt;
  if (drill_->always && stuck_.size() < kMostStuck) stuck_.try_emplace(target.kind, *fault);
  if (target.previous.present()) fault->previous = target.previous;
  ++fired_;
  return fault;
}

std::optional<Fault> Injector::stuck(uint64_t kind) const {
  const std::scoped_lock lock(mutex_);
  const auto found = stuck_.find(kind);
  return found == stuck_.end() ? std::nullopt : std::optional(found->second);
}

const Drill* Injector::hand_over(std::string_view part) {
  if (!drill_ || (!drill_->part.empty() && drill_->part != part)) return nullptr;
  const std::scoped_lock lock(mutex_);
  handed_over_ = true;
  return drill_->always || drill_->rate || fired_ == 0 ? &*drill_ : nullptr;
}

void Injector::count_fired(uint64_t kind, const Fault& fault, int64_t times) {
  const std::scoped_lock lock(mutex_);
  if (drill_ && drill_->always && stuck_.size() < kMostStuck) stuck_.try_emplace(kind, fault);
  fired_ += times;
}

void Injector::end_step() {
  const std::scoped_lock lock(mutex_);
  const int64_t operations = std::exchange(operations_, 0);
  if (operations > 0 && (operations_per_step_ == 0 || operations < operations_per_step_))
    operations_per_step_ = operations;
}

}  // namespace aegis
