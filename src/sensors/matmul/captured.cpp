// The matmul sensor's way with calls that are being captured in a CUDA graph. Nothing here starts
// a trial, waits for the device or reads from it.
#include "sensors/matmul/call.h"
#include "sensors/matmul/checker.h"

namespace aegis {

MatmulDevice* MatmulChecker::capturing_device(Device device) {
  // This also starts a GPU's back end at its first matmul, sampled or not. That loads our kernels
  // where the program loads its own; later, a load could wait for a pending receive for ever.
  MatmulDevice* found = device.kind == DeviceKind::kCuda ? device_for(device) : nullptr;
  if (found == nullptr) return nullptr;
  return found->executor.backend().capturing(found->executor.stream()) ? found : nullptr;
}

std::unique_ptr<MatmulPlan> MatmulChecker::plan_capture(const Matmul& call, Site& site,
                                                        MatmulDevice& device) {
  Executor& executor = device.executor;
  const CapturedCall captured{executor.backend(), executor.stream(), site, flops_of(call)};
  const auto leave_out = [&](const char* reason) {
    graphs_.leave_out(captured, reason);
    return nullptr;
  };
  const Mode mode = session_.mode(captured.backend);
  if (mode.fp16_accumulation && call.a.dtype == DType::kFloat16)
    return leave_out("fp16 accumulation");

  const Injector& injector = session_.injector();
  const Drill* drill =
      injector.aims_at("matmul") || injector.aims_at("store")
          ? graphs_.drills().due(site.key.part, graphs_.kernels(captured.backend), captured.stream)
          : nullptr;
  // A graph would copy the addend, or round the wide route's accumulators, on every replay.
  const bool sampled = session_.options().budget.has_value();
  const bool copies_addend = is_in_place(call) && has_addend(call);
  if (drill == nullptr && sampled && copies_addend) return leave_out("in place in a CUDA graph");
  if (drill == nullptr && !graphs_.admit(captured)) return nullptr;
  const auto [route, arithmetic] = device.routes.recall(call, mode, !sampled);

  auto plan = std::make_unique<MatmulPlan>();
  plan->checker = this;
  plan->device = &device;
  plan->site = &site;
  plan->planned = call;
  plan->captured = true;
  plan->drill = drill;
  if (drill != nullptr) plan->shot.emplace();
  plan->job.ticket = {{.arithmetic = arithmetic,
                       .tolerance = tolerance_for(call, route, arithmetic, 1),
                       .mode = mode.digest,
                       .site = site.id},
                      call,
                      route};
  if (copies_addend) plan->addend = executor.copy_of(operands_of(call).addend);
  return plan;
}

void MatmulChecker::capture(MatmulPlan& plan) {
  Executor& executor = plan.device->executor;
  Job& job = plan.job;
  const Route route = job.ticket.route;
  graphs_.add({executor.backend(), executor.stream(), *plan.site, flops_of(plan.planned)},
              to_string(route), job.operands.out.blocks(), [&](Draw* draw) {
                job.draw = draw;
                route == Route::kOwn ? executor.check(job) : executor.compute(job);
              });
}

void MatmulChecker::capture_with_fault(MatmulPlan& plan, const Target& target) {
  Executor& executor = plan.device->executor;
  GraphKernels& kernels = graphs_.kernels(executor.backend());
  const auto armed =
      graphs_.drills().arm(*plan.drill, target, executor.backend(), kernels, executor.stream());
  if (plan.job.ticket.route == Route::kOwn) {
    kernels.spoil(target.clean, armed.get(), executor.stream());
  } else {
    plan.job.fault.stage = target.stage;
    plan.job.armed = armed.get();
  }
  capture(plan);
}

}  // namespace aegis
