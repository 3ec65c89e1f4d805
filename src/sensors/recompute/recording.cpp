#include <algorithm>

#include "aegis/recompute.h"
#include "core/text.h"
#include "sensors/recompute/checker.h"
#include "sensors/recompute/drill.h"

namespace aegis {
namespace {

constexpr const char* kFailure = "a recomputation could not be checked";

uint64_t shape_of(const RawTensor& tensor) {
  uint64_t digest = hash_of(tensor.element_bytes, tensor.typed, tensor.dtype);
  for (int dim = 0; dim < tensor.rank; ++dim) digest = hash_of(digest, tensor.shape[dim]);
  return digest;
}

/// Libraries choose kernels, and with them the order of sums, by strides and alignment too.
uint64_t layout_of(const RawTensor& tensor) {
  const uintptr_t alignment = tensor.device.kind == DeviceKind::kCpu ? 64 : 256;
  uint64_t digest = hash_of(shape_of(tensor), Devices::slot(tensor.device),
                            reinterpret_cast<uintptr_t>(tensor.data) % alignment);
  for (int dim = 0; dim < tensor.rank; ++dim) digest = hash_of(digest, tensor.strides[dim]);
  return digest;
}

/// The first pass reads in the order of memory. The second follows it, whatever its own strides.
template <typename Entry>
DimOrder order_for(const RawTensor& tensor, const Entry* twin) {
  return twin != nullptr && twin->shape == shape_of(tensor) ? twin->order : memory_order(tensor);
}

}  // namespace

struct RecordingState {
  RecordingState(std::shared_ptr<Session> its_session, RecomputeChecker& its_checker,
                 std::shared_ptr<Segment> its_segment, bool is_first)
      : session(std::move(its_session)),
        checker(its_checker),
        segment(std::move(its_segment)),
        first(is_first) {
    trace.step = session->step();
  }

  /// Runs work of our own, whose failure leaves the segment unchecked.
  template <typename Work>
  void shielded(const Work& work) {
    if (finished || !session->enter(Pass::kRecompute)) return;
    try {
      work();
    } catch (const std::exception& error) {
      session->warnings().warn(kFailure, error.what());
      segment->abandon("check failed");
    }
  }

  template <typename Work>
  void record(const Work& work) {
    if (trace.prints.size() + trace.notes.size() >= Trace::kMostEntries)
      segment->abandon("segment too long");
    if (segment->checked) shielded(work);
  }

  Print print(const RawTensor& tensor) {
    return trace.prints.emplace_back(checker.print(tensor, segment->site));
  }

  uint64_t mode(Device device) { return session->mode(checker.backend(device)).digest; }

  void note_mode() {
    record([&] {
      trace.notes.push_back({Influence::kSetting, "precision or thread settings", 0,
                             mode(segment->site.key.device), nullptr});
    });
  }

  void drill(std::string_view site, std::string_view part, const RawTensor& tensor) {
    if (session->injector().aims_at(site))
      shielded([&] { drill_tensor(*session, tensor, part, session->step()); });
  }

  /// Unsegmented operators have a recording each, which is added to the pair's.
  void hand_over() {
    const std::scoped_lock lock(segment->mutex);
    Trace& whole = first ? segment->first : segment->second;
    whole.prints.insert(whole.prints.end(), trace.prints.begin(), trace.prints.end());
    whole.operators.insert(whole.operators.end(), trace.operators.begin(), trace.operators.end());
  }

  /// First, because all that follows points into it.
  std::shared_ptr<Session> session;
  RecomputeChecker& checker;
  std::shared_ptr<Segment> segment;
  bool first;
  bool finished = false;
  Trace trace;
  struct Running {
    bool repeatable = false;
    std::optional<Trace::Operator> call;
  };
  /// The innermost is last. One operator may call others, as a loop over groups does.
  std::vector<Running> running;
  int64_t repeatable_operators = 0;
};

Recording::Recording(std::unique_ptr<RecordingState> state) : state_(std::move(state)) {}
Recording::Recording() = default;
Recording::Recording(Recording&&) noexcept = default;
Recording& Recording::operator=(Recording&&) noexcept = default;
Recording::~Recording() = default;

bool Recording::thorough() const { return state_ && state_->segment->thorough; }

bool Recording::wants_operators() const {
  return thorough() || (state_ && state_->session->injector().aims_at("recompute"));
}

Recording Recording::repeat() const {
  if (!state_ || !state_->first || !state_->finished) return {};
  auto next =
      std::make_unique<RecordingState>(state_->session, state_->checker, state_->segment, false);
  next->note_mode();
  return Recording(std::move(next));
}

void Recording::input(const RawTensor& tensor, int64_t version) {
  if (!state_) return;
  if (!state_->first && !state_->segment->inputs_rebuilt) state_->drill("saved", "", tensor);
  state_->record([&] {
    const auto& earlier = state_->segment->first.inputs;
    const size_t index = state_->trace.inputs.size();
    const DimOrder order = order_for(tensor, index < earlier.size() ? &earlier[index] : nullptr);
    state_->trace.inputs.push_back(
        {shape_of(tensor), version, order, state_->print(permuted(tensor, order))});
  });
}

void Recording::activation(int64_t number, std::string_view name, const RawTensor& tensor) {
  if (!state_) return;
  state_->record([&] {
    const auto& earlier = state_->segment->first.activations;
    const auto twin = std::ranges::find(earlier, number, &Trace::Activation::number);
    const DimOrder order = order_for(tensor, twin != earlier.end() ? &*twin : nullptr);
    state_->trace.activations.push_back({number, std::string(name), shape_of(tensor), order,
                                         state_->print(permuted(tensor, order))});
  });
}

void Recording::influence(Influence kind, std::string_view name, uint64_t value) {
  if (!state_) return;
  Trace& trace = state_->trace;
  state_->record(
      [&] { trace.notes.push_back({kind, std::string(name), trace.progress, value, nullptr}); });
}

void Recording::state(std::string_view name, const RawTensor& tensor) {
  if (!state_) return;
  state_->record([&] {
    state_->trace.notes.push_back(
        {Influence::kState, std::string(name), 0, 0, state_->print(tensor)});
  });
}

void Recording::advance() {
  if (state_) ++state_->trace.progress;
}

void Recording::begin_operator(std::string_view name, OperatorKind kind, uint64_t scalars,
                               std::span<const RawTensor> operands) {
  if (!state_) return;
  const bool repeatable = kind == OperatorKind::kRepeatable;
  state_->running.push_back({repeatable, {}});
  // Where another thread may write the operands, their fingerprints say nothing of what is read.
  const bool pointless = !thorough() || state_->session->writes_may_race();
  if (operands.empty() || (repeatable && pointless)) return;
  state_->record([&] {
    const Device device = operands.front().device;
    const auto stream = reinterpret_cast<uintptr_t>(state_->session->host().stream(device));
    const uint64_t form = hash_of(hash_text(name), scalars, state_->mode(device), stream);
    Trace::Operator call{std::string(name), kind, state_->trace.progress, form, {}, {}};
    for (const RawTensor& operand : operands) {
      call.form = hash_of(call.form, layout_of(operand));
      call.operands.push_back(state_->print(in_memory_order(operand)));
    }
    state_->running.back().call = std::move(call);
  });
}

void Recording::end_operator(std::span<const RawTensor> results) {
  if (!state_ || state_->running.empty()) return;
  RecordingState::Running ended = std::move(state_->running.back());
  state_->running.pop_back();
  const Segment& segment = *state_->segment;
  if (ended.repeatable && !results.empty() && !segment.unsegmented) {
    const bool recomputed = ++state_->repeatable_operators <= segment.recomputed_operators;
    if (!state_->first || recomputed)
      state_->drill("recompute", state_->first ? "forward" : "recompute", results.front());
  }
  if (!ended.call) return;
  state_->record([&] {
    Trace::Operator& call = *ended.call;
    for (const RawTensor& result : results) {
      call.form = hash_of(call.form, layout_of(result));
      call.results.push_back(state_->print(in_memory_order(result)));
    }
    state_->trace.operators.push_back(std::move(call));
    if (segment.unsegmented) state_->hand_over();
  });
}

void Recording::finish() {
  if (!state_ || state_->segment->unsegmented) return;
  state_->shielded([&] {
    state_->finished = true;
    state_->trace.writes_may_race = state_->session->writes_may_race();
    if (state_->first) {
      state_->segment->first = std::move(state_->trace);
    } else {
      state_->checker.submit(state_->segment, std::move(state_->trace),
                             state_->repeatable_operators);
    }
  });
}

RecomputeSensor::RecomputeSensor(Guard& guard) : session_(guard.session()) {
  auto checker = std::make_unique<RecomputeChecker>(*session_);
  checker_ = checker.get();
  session_->attach(SensorId::kRecompute, std::move(checker));
}

Recording RecomputeSensor::begin(LayerId layer, Device device, bool inputs_rebuilt) {
  // Not `kForward`: a nested segment starts on a thread of the backward pass.
  if (!session_->enter(Pass::kRecompute)) return {};
  try {
    auto segment = checker_->admit({SensorId::kRecompute, layer, "recomputation", device});
    if (!segment) return {};
    if (checker_->backend(device).capturing(session_->host().stream(device))) {
      segment->abandon("captured in a CUDA graph");
      return {};
    }
    segment->inputs_rebuilt = inputs_rebuilt;
    auto state = std::make_unique<RecordingState>(session_, *checker_, std::move(segment), true);
    state->note_mode();
    return Recording(std::move(state));
  } catch (const std::exception& error) {
    session_->warnings().warn(kFailure, error.what());
    return {};
  }
}

Recording RecomputeSensor::unsegmented(Pass pass, Device device) {
  if (!session_->enter(Pass::kRecompute)) return {};
  try {
    auto segment = checker_->unsegmented(pass, device);
    if (!segment) return {};
    return Recording(std::make_unique<RecordingState>(session_, *checker_, std::move(segment),
                                                      pass == Pass::kForward));
  } catch (const std::exception& error) {
    session_->warnings().warn(kFailure, error.what());
    return {};
  }
}

void RecomputeSensor::count_unchecked(std::string_view reason) {
  if (session_->enter(Pass::kRecompute))
    session_->coverage().unchecked(SensorId::kRecompute, reason, 1);
}

}  // namespace aegis
