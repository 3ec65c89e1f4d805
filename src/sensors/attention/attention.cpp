// The attention sensor: decides which calls are checked, and hands them to a back end.
#include "aegis/attention.h"

#include "graphs/checks.h"
#include "sensors/attention/call.h"
#include "sensors/attention/task.h"

namespace aegis {

using namespace attention;  // NOLINT(google-build-using-namespace): this file is its public face.

class AttentionChecker final : public Sensor {
 public:
  AttentionChecker(Session& session, AttentionKernel own)
      : session_(session), own_(std::move(own)) {}

  void drill(const char* op, Part part, const TensorView& result) {
    Injector& injector = session_.injector();
    if (!injector.aims_at("attention") || result.rank != 4 || result.span_bytes() == 0) return;
    Backend* backend = session_.devices().get(result.device);
    const Stream stream = session_.host().stream(result.device);
    if (backend == nullptr) return;
    if (backend->capturing(stream)) return capture_drill(op, part, result, *backend, stream);
    const auto shot = injector.due(kPartNames[part], session_.step());
    if (!shot) return;
    const DrillTarget target(op, part, result, session_.options().inject);
    const auto fault =
        injector.aim(*shot, {target.sample, {}, result.dtype, target.kind}, *backend, stream);
    if (fault) backend->spoil(target.sample, *fault, stream);
  }

  /// Returns why the call went unchecked, or null.
  const char* check(Attention call, Where where) {
    for (const Part part : {kDQ, kDK, kDV}) drill(call.op, part, call.*kMembers[part]);
    const Device device = call.q.device;
    Site& site = session_.sites().find({SensorId::kAttention, where.layer, "attention", device,
                                        hash_of(call.q.dtype, call.q.shape[3])});
    if (Backend* gpu = device.kind == DeviceKind::kCuda ? session_.devices().get(device) : nullptr;
        gpu != nullptr && gpu->capturing(session_.host().stream(device))) {
      capture(call, site, *gpu);
      return nullptr;
    }
    const double work = flops_of(problem_of(call));
    described_work_ += work;
    ++described_calls_;
    if (!session_.governor().admit(site, session_.step(), work)) return "not sampled";
    Backend* backend = session_.devices().get(device);
    if (backend == nullptr) return "device not supported";
    const Stream stream = session_.host().stream(device);
    const Mode mode = session_.mode(*backend);
    // The CPU kernel's products then drop bits of Q and K, and the exponential magnifies that.
    if (device.kind == DeviceKind::kCpu && call.q.dtype == DType::kFloat32 &&
        mode.fp32_fraction_bits < Mode{}.fp32_fraction_bits) {
      return "reduced fp32 precision";
    }

    call.own_forward &= !foreign_.contains(site.id);
    Ticket ticket = ticket_for(call);
    ticket.widening = site.tolerance.next();
    ticket.site = site.id;
    ticket.step = session_.step();
    ticket.mode = mode.digest;
    const int64_t groups = ticket.problem.groups();
    const Meter meter = session_.governor().time_check(site, work);
    kernels_for(*backend).check(ticket, {0, groups}, stream);
    session_.coverage().checked(SensorId::kAttention, route_of(ticket.identities), work, groups);
    return nullptr;
  }

  std::unique_ptr<Task> open(const Delivery& delivery, Backend& backend) override {
    graphs_.tally();
    return std::make_unique<GroupTask>(session_, backend, own_, foreign_, delivery.body<Flag>(),
                                       delivery.evidence);
  }

  [[nodiscard]] double mean_work() const {
    return described_work_ / static_cast<double>(std::max<int64_t>(described_calls_, 1));
  }

  void idle() override { graphs_.idle(); }
  void watch() override { graphs_.tally(); }
  void flush(bool closing) override { graphs_.flush(closing); }

 private:
  void capture_drill(const char* op, Part part, const TensorView& result, Backend& backend,
                     Stream stream) {
    GraphKernels& kernels = graphs_.kernels(backend);
    const Drill* due = graphs_.drills().due(kPartNames[part], kernels, stream);
    if (due == nullptr) return;
    const DrillTarget target(op, part, result, session_.options().inject);
    const auto armed = graphs_.drills().arm(*due, {target.sample, {}, result.dtype, target.kind},
                                            backend, kernels, stream);
    kernels.spoil(target.sample, armed.get(), stream);
  }

  void capture(Attention call, Site& site, Backend& backend) {
    call.own_forward &= !foreign_.contains(site.id);
    Ticket ticket = ticket_for(call);
    ticket.site = site.id;
    ticket.mode = session_.mode(backend).digest;
    const CapturedCall captured{backend, session_.host().stream(backend.device()), site,
                                flops_of(ticket.problem)};
    if (!graphs_.admit(captured)) return;
    const int64_t groups = ticket.problem.groups();
    graphs_.add(captured, route_of(ticket.identities), groups, [&](Draw* draw) {
      ticket.draw = draw;
      kernels_for(backend).check(ticket, {0, groups}, captured.stream);
    });
  }

  Kernels& kernels_for(Backend& backend) {
    const std::scoped_lock lock(mutex_);
    auto& kernels = kernels_[Devices::slot(backend.device())];
    if (!kernels) {
      kernels = backend.device().kind == DeviceKind::kCpu
                    ? make_cpu_kernels(backend)
                    : make_cuda_kernels(backend, session_.host());
    }
    return *kernels;
  }

  Session& session_;
  GraphChecks graphs_{session_, SensorId::kAttention};
  AttentionKernel own_;
  ForeignSites foreign_;
  std::atomic<double> described_work_ = 0;
  std::atomic<int64_t> described_calls_ = 0;
  std::mutex mutex_;
  std::array<std::unique_ptr<Kernels>, Devices::kSlots> kernels_;
};

AttentionSensor::AttentionSensor(Guard& guard, AttentionKernel kernel) : session_(guard.session()) {
  auto checker = std::make_unique<AttentionChecker>(*session_, std::move(kernel));
  checker_ = checker.get();
  session_->attach(SensorId::kAttention, std::move(checker));
}

void AttentionSensor::after_forward(const char* op, const TensorView& out) {
  if (!session_->enter(Pass::kBackward)) return;
  try {
    checker_->drill(op, kO, out);
  } catch (const std::exception& error) {
    session_->warnings().warn("a drill on attention failed", error.what());
  }
}

void AttentionSensor::after_backward(const Attention& call, Where where) {
  if (const char* reason = obstacle(call)) return count_unchecked(reason);
  if (!session_->enter(where.pass)) return;
  const char* reason = "check failed";
  try {
    reason = checker_->check(call, where);
  } catch (const std::exception& error) {
    session_->warnings().warn("an attention call could not be checked", error.what());
  }
  if (reason != nullptr)
    session_->coverage().unchecked(SensorId::kAttention, reason, flops_of(problem_of(call)));
}

bool AttentionSensor::rests(Device device, Pass pass) {
  const double work = checker_->mean_work();
  if (work == 0 || !session_->rests(device)) return false;
  if (pass == Pass::kBackward)
    session_->coverage().unchecked(SensorId::kAttention, "not sampled", work);
  return true;
}

void AttentionSensor::count_unchecked(std::string_view reason) {
  if (session_->enter(Pass::kBackward))
    session_->coverage().unchecked(SensorId::kAttention, reason, 0);
}

}  // namespace aegis
