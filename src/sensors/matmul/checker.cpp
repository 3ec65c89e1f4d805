#include "sensors/matmul/checker.h"

#include <bit>

#include "sensors/matmul/call.h"
#include "sensors/outlier/sensor.h"
#include "sensors/product/task.h"

namespace aegis {
namespace {

/// A weight gradient is the backward product whose left operand is transposed.
const char* part_of(const Matmul& call, Pass pass) {
  if (pass != Pass::kBackward) return "forward";
  const Matrices a = as_matrices(call.a);
  return a.row_stride == 1 && a.col_stride != 1 ? "wgrad" : "dgrad";
}

/// Equal for calls that run about as fast as each other.
uint64_t form_of(const Matmul& call) {
  const auto size = [](int64_t side) { return std::bit_width(static_cast<uint64_t>(side * side)); };
  const Matrices a = as_matrices(call.a);
  return hash_of(size(a.rows), size(a.cols), size(as_matrices(call.b).cols), has_addend(call));
}

/// Gives the job its output, and says whether that has the layout that was planned for.
bool bind(MatmulPlan& plan, const TensorView& out) {
  Ticket& ticket = plan.job.ticket;
  ticket.call.out = out;
  plan.job.operands = operands_of(ticket.call);
  if (plan.addend.memory) plan.job.operands.addend = plan.addend.view;
  return kind_of(ticket.call, ticket.mode) == kind_of(plan.planned, ticket.mode) &&
         obstacle(ticket.call) == nullptr;
}

}  // namespace

MatmulDevice* MatmulChecker::device_for(Device device) {
  Backend* backend = session_.devices().get(device);
  if (backend == nullptr) return nullptr;
  const std::scoped_lock lock(mutex_);
  auto& state = devices_[Devices::slot(device)];
  if (!state) state = std::make_unique<MatmulDevice>(session_, *backend, own_);
  return state.get();
}

std::nullptr_t MatmulChecker::skip(const Matmul& call, const char* reason) {
  session_.coverage().unchecked(SensorId::kMatmul, reason, flops_of(call));
  return nullptr;
}

void MatmulChecker::give_up(const Matmul& call, const std::exception& error) {
  session_.warnings().warn("a matmul could not be checked", error.what());
  skip(call, "check failed");
}

std::unique_ptr<MatmulPlan> MatmulChecker::plan(Matmul call, Where where) {
  if (!session_.enter(where.pass)) return nullptr;
  if (call.out.data == nullptr) call.out = new_output(call);
  if (!is_well_formed(call)) return skip(call, "unsupported form");
  if (const char* reason = obstacle(call)) return skip(call, reason);
  try {
    const char* part = part_of(call, where.pass);
    // The width is what stays the same when the number of tokens varies, attention aside.
    const int64_t width = call.a.rank == 2 ? call.b.shape[1] : 0;
    Site& site = session_.sites().find(
        {SensorId::kMatmul, where.layer, part, call.a.device, hash_of(call.a.dtype, width)});
    if (MatmulDevice* device = capturing_device(call.a.device))
      return plan_capture(call, site, *device);
    const auto draw = session_.governor().admit(site, session_.step(), flops_of(call));
    Injector& injector = session_.injector();
    const auto shot = injector.aims_at("matmul") || injector.aims_at("store")
                          ? injector.due(part, session_.step())
                          : std::nullopt;
    if (!draw && !shot) return pass_over(call, site);
    return prepare(call, site, draw, shot);
  } catch (const std::exception& error) {
    give_up(call, error);
    return nullptr;
  }
}

bool MatmulChecker::rests(const Matmul& call) {
  if (!session_.rests(call.a.device)) return false;
  skip(call, "not sampled");
  return true;
}

std::unique_ptr<MatmulPlan> MatmulChecker::pass_over(const Matmul& call, Site& site) {
  skip(call, "not sampled");
  Meter meter = session_.governor().time_span(Span::kBaseline, site, flops_of(call), form_of(call));
  if (!meter) return nullptr;
  auto plan = std::make_unique<MatmulPlan>();
  plan->checker = this;
  plan->site = &site;
  plan->meter = std::move(meter);
  return plan;
}

std::unique_ptr<MatmulPlan> MatmulChecker::prepare(const Matmul& call, Site& site,
                                                   std::optional<uint64_t> draw,
                                                   std::optional<Shot> shot) {
  MatmulDevice* device = device_for(call.a.device);
  if (device == nullptr) return skip(call, "device not supported");
  Executor& executor = device->executor;
  const Mode mode = session_.mode(executor.backend());
  if (mode.fp16_accumulation && call.a.dtype == DType::kFloat16)
    return skip(call, "fp16 accumulation");
  const auto [route, arithmetic] = device->routes.choose(call, mode);

  auto plan = std::make_unique<MatmulPlan>();
  plan->checker = this;
  plan->device = device;
  plan->site = &site;
  plan->planned = call;
  plan->shot = shot;
  plan->job.goal = draw ? Job::Goal::kJudge : Job::Goal::kCompute;
  const float widening = draw ? site.tolerance.next() : 1;
  const auto weights = static_cast<uint32_t>(draw.value_or(0));
  plan->job.ticket = {{.arithmetic = arithmetic,
                       .tolerance = tolerance_for(call, route, arithmetic, widening),
                       .mode = mode.digest,
                       .row_weights = row_draw(weights),
                       .col_weights = col_draw(weights),
                       .site = site.id,
                       .widening = widening,
                       .step = session_.step()},
                      call,
                      route};
  Governor& governor = session_.governor();
  const double work = flops_of(call);
  if (route != Route::kOwn && !shot) {
    if (!is_in_place(call) && governor.demands_baseline(site, work, form_of(call))) {
      time_own_kernel(executor, call, site);
    }
    plan->meter = governor.time_span(Span::kReplacement, site, work, form_of(call));
  }
  if (draw) plan->job.peak = OutlierSensor::peak_for(session_, site, executor.backend());
  if (is_in_place(call) && has_addend(call))
    plan->addend = executor.copy_of(operands_of(call).addend);
  return plan;
}

void MatmulChecker::time_own_kernel(Executor& executor, Matmul call, const Site& site) {
  Governor& governor = session_.governor();
  const Meter cost = governor.time(Cost::kTrials, call.a.device);
  const Meter baseline = governor.time_span(Span::kBaseline, site, flops_of(call), form_of(call));
  const auto memory = session_.host().allocate(call.a.device, call.out.span_bytes());
  call.out.data = memory.get();
  executor.run_own(call);
}

void MatmulChecker::count(const MatmulPlan& plan) {
  if (plan.captured) return;
  const Job& job = plan.job;
  if (job.goal == Job::Goal::kCompute) {
    skip(job.ticket.call, "not sampled");
  } else {
    session_.coverage().checked(SensorId::kMatmul, to_string(job.ticket.route),
                                flops_of(job.ticket.call), job.operands.out.blocks());
  }
}

void MatmulChecker::compute_with_fault(MatmulPlan& plan) {
  Executor& executor = plan.device->executor;
  Job& job = plan.job;
  const Scratch previous = executor.copy_of(job.operands.out);
  Job clean = job;
  clean.goal = Job::Goal::kCompute;
  executor.compute(clean);

  const bool in_accumulator =
      session_.injector().aims_at("matmul") && job.ticket.route != Route::kOwn;
  const Target target{
      job.operands.out, previous.view, in_accumulator ? DType::kFloat32 : job.operands.out.dtype,
      drill_kind(job.ticket), in_accumulator ? Fault::Stage::kAccumulator : Fault::Stage::kStore};
  if (plan.captured) return capture_with_fault(plan, target);
  job.fault = session_.injector()
                  .aim(*plan.shot, target, executor.backend(), executor.stream())
                  .value_or(Fault{});
  executor.compute(job);
}

bool MatmulChecker::compute(MatmulPlan& plan, const TensorView& out) {
  Executor& executor = plan.device->executor;
  if (!bind(plan, out)) return false;
  try {
    if (plan.shot) {
      compute_with_fault(plan);
    } else {
      plan.captured ? capture(plan) : executor.compute(plan.job);
    }
    plan.meter.stop();
    count(plan);
    return true;
  } catch (const std::exception& error) {
    session_.warnings().warn("a route failed, so some matmuls are checked with a wider tolerance",
                             error.what());
    plan.device->routes.revoke(plan.planned, plan.job.ticket.mode);
  }
  // The program's kernel needs its addend back. If the device refuses even this copy, it is broken
  // for the program too, and a wrong result must not be passed off in silence.
  if (plan.addend.memory)
    executor.backend().copy(plan.job.operands.out, plan.addend.view, executor.stream());
  return false;
}

void MatmulChecker::finish(MatmulPlan& plan, const TensorView& out) {
  plan.meter.stop();
  if (plan.device == nullptr) return;
  const bool as_planned = bind(plan, out);
  Ticket& ticket = plan.job.ticket;
  // The tolerance belongs to the route and the kind of call that were planned.
  if (!as_planned || ticket.route != Route::kOwn) {
    skip(plan.planned, as_planned ? "check failed" : "unsupported form");
    return;
  }
  try {
    if (plan.captured) return capture(plan);
    if (plan.job.goal == Job::Goal::kJudge) {
      const Meter meter = session_.governor().time_span(
          Span::kExtra, *plan.site, flops_of(plan.planned), form_of(plan.planned));
      plan.device->executor.check(plan.job);
    }
    count(plan);
  } catch (const std::exception& error) {
    give_up(plan.planned, error);
  }
}

std::unique_ptr<Task> MatmulChecker::open(const Delivery& delivery, Backend& backend) {
  graphs_.tally();
  Executor& executor = device_for(backend.device())->executor;
  if (auto product = open_product(session_, executor, round_off_, delivery)) return product;
  return std::make_unique<MatmulTask>(session_, executor, round_off_, delivery.body<Flag>(),
                                      delivery.evidence);
}

void MatmulChecker::idle() {
  graphs_.idle();
  for (Backend* backend : session_.devices().started())
    device_for(backend->device())->routes.idle();
}

}  // namespace aegis
