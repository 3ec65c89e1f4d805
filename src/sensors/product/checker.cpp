// Decides which products are checked, and carries that out.
#include <stdexcept>

#include "core/text.h"
#include "sensors/matmul/checker.h"
#include "sensors/product/call.h"

namespace aegis {
namespace {

constexpr int kTf32Bits = 10;

struct ProductDevice {
  ProductDevice(Backend& backend, Host& host)
      : executor(backend, host, no_kernel), kernels(make_product_kernels(backend.device())) {}

  MatmulKernel no_kernel;
  /// Only for copies, and for what it knows of the device's arithmetic.
  Executor executor;
  std::unique_ptr<ProductKernels> kernels;
};

GraphChecks& graphs_of(Session& session) {
  auto* matmul = dynamic_cast<MatmulChecker*>(session.sensor(SensorId::kMatmul));
  if (matmul == nullptr) throw std::invalid_argument("a ProductSensor needs a MatmulSensor first");
  return matmul->graphs();
}

const char* route_of(const ProductProblem& problem) {
  return problem.only_empty_groups ? "empty groups" : "own";
}

int64_t blocks_in(const ProductProblem& problem) {
  return problem.only_empty_groups ? 0 : problem.out.blocks();
}

/// Kernels write nothing past the last group.
DeviceExtent written_extent(const ProductProblem& problem) {
  const auto end_if = [&](Split split) {
    return problem.split == split
               ? static_cast<const int32_t*>(problem.ends.address({0, 0, problem.groups - 1}))
               : nullptr;
  };
  return {end_if(Split::kRows), end_if(Split::kCols)};
}

/// It waits for the device, so it is for drills.
Matrices written_part(const ProductProblem& problem, Backend& backend, Stream stream) {
  DeviceExtent extent = written_extent(problem);
  const int32_t*& on_device = extent.rows != nullptr ? extent.rows : extent.cols;
  int32_t end = 0;
  if (on_device != nullptr)
    backend.download(&end, std::exchange(on_device, &end), sizeof(end), stream);
  return extent.clip(problem.out);
}

}  // namespace

struct ProductPlan {
  ProductChecker* checker = nullptr;
  ProductDevice* device = nullptr;
  Site* site = nullptr;
  double flops = 0;
  std::optional<uint64_t> draw;
  std::optional<Shot> shot;
  /// What the output held, if the kernel adds to it.
  Scratch kept;
  /// Set if the call is being captured in a CUDA graph, where the device draws and shoots.
  bool captured = false;
  const Drill* drill = nullptr;
};

class ProductChecker {
 public:
  explicit ProductChecker(std::shared_ptr<Session> session)
      : session_(std::move(session)), graphs_(graphs_of(*session_)) {}

  bool rests(Device device, double flops) {
    if (!session_->rests(device)) return false;
    skip("not sampled", flops);
    return true;
  }

  std::unique_ptr<ProductPlan> plan(const ProductSummary& summary) {
    if (!session_->enter(summary.where.pass)) return nullptr;
    try {
      return prepare(summary);
    } catch (const std::exception& error) {
      warn(error);
      return skip("check failed", summary.flops);
    }
  }

  void keep(ProductPlan& plan, const TensorView& out) {
    if (!(plan.captured ? may_copy_in_graph(plan) : plan.draw.has_value())) return;
    try {
      const Meter meter = session_->governor().time_check(*plan.site, plan.flops);
      plan.kept = plan.device->executor.copy_of(matrices_of(out));
    } catch (const std::exception& error) {
      warn(error);
    }
  }

  void finish(ProductPlan& plan, const ProductOperator& op, const Product& call) {
    try {
      const char* reason = check(plan, op, call);
      if (reason == nullptr) return;
      if (plan.captured) return graphs_.leave_out(captured_call(plan), reason);
      skip(reason, plan.flops);
    } catch (const std::exception& error) {
      warn(error);
      skip("check failed", plan.flops);
    }
  }

  std::nullptr_t skip(std::string_view reason, double flops) {
    session_->coverage().unchecked(SensorId::kMatmul, reason, flops);
    return nullptr;
  }

 private:
  std::unique_ptr<ProductPlan> prepare(const ProductSummary& summary) {
    const char* part = summary.where.pass != Pass::kBackward ? "forward"
                       : summary.over_tokens                 ? "wgrad"
                                                             : "dgrad";
    Site& site =
        session_->sites().find({SensorId::kMatmul, summary.where.layer, part, summary.device,
                                hash_of(hash_text("product"), summary.width)});
    // As with plain matmuls, a GPU's first call loads our kernels, whether it is sampled or not.
    ProductDevice* device = device_for(summary.device);
    if (device == nullptr) return skip("device not supported", summary.flops);
    Backend& backend = device->executor.backend();
    const Stream stream = device->executor.stream();
    Injector& injector = session_->injector();
    const bool aimed_at =
        summary.flops > 0 && (injector.aims_at("matmul") || injector.aims_at("store"));

    ProductPlan plan{this, device, &site, summary.flops, {}, {}, {}, backend.capturing(stream)};
    if (plan.captured) {
      if (aimed_at) plan.drill = graphs_.drills().due(part, graphs_.kernels(backend), stream);
    } else {
      plan.draw = session_->governor().admit(site, session_->step(), summary.flops);
      if (aimed_at) plan.shot = injector.due(part, session_->step());
      if (!plan.draw && !plan.shot) return skip("not sampled", summary.flops);
    }
    return std::make_unique<ProductPlan>(std::move(plan));
  }

  /// A graph makes its copies on every replay, drawn or not.
  [[nodiscard]] bool may_copy_in_graph(const ProductPlan& plan) const {
    return plan.drill != nullptr || !session_->options().budget;
  }

  static CapturedCall captured_call(const ProductPlan& plan) {
    Executor& executor = plan.device->executor;
    return {executor.backend(), executor.stream(), *plan.site, plan.flops};
  }

  /// Returns why the call was not checked, or null if it has been counted.
  const char* check(ProductPlan& plan, const ProductOperator& op, const Product& call) {
    Backend& backend = plan.device->executor.backend();
    if (!is_well_formed(call, backend.device())) return "unsupported form";
    ProductTicket ticket;
    ticket.op = &op;
    ticket.problem = problem_of(call);
    ticket.in_place = ticket.problem.addend.data == call.out.data;
    ticket.fast_accumulation = call.fast_accumulation;
    ticket.site = plan.site->id;
    ticket.step = session_->step();
    if (plan.shot) spoil(plan, ticket);
    if (!plan.captured && !plan.draw) return "not sampled";
    if (ticket.in_place) {
      if (plan.captured && !may_copy_in_graph(plan)) return "in place in a CUDA graph";
      const Matrices& kept = plan.kept.view;
      const Matrices& out = ticket.problem.out;
      if (!kept.present() || kept.batch != out.batch || kept.rows != out.rows ||
          kept.cols != out.cols) {
        return "check failed";
      }
      ticket.problem.addend = kept;
    }

    const Mode mode = session_->mode(backend);
    if (mode.fp16_accumulation && call.a.values.dtype == DType::kFloat16)
      return "fp16 accumulation";
    ticket.mode = mode.digest;
    if (plan.draw) ticket.widening = plan.site->tolerance.next();
    describe_arithmetic(ticket, call, *plan.device, mode);
    plan.captured ? capture(plan, ticket) : run(plan, ticket);
    return nullptr;
  }

  void run(const ProductPlan& plan, ProductTicket ticket) {
    const auto weights = static_cast<uint32_t>(plan.draw.value_or(0));
    ticket.row_weights = row_draw(weights);
    ticket.col_weights = col_draw(weights);
    const Meter meter = session_->governor().time_check(*plan.site, plan.flops);
    plan.device->kernels->check(ticket, plan.device->executor.backend(), session_->host());
    session_->coverage().checked(SensorId::kMatmul, route_of(ticket.problem), plan.flops,
                                 blocks_in(ticket.problem));
  }

  void capture(const ProductPlan& plan, const ProductTicket& ticket) {
    const CapturedCall call = captured_call(plan);
    const ProductProblem& problem = ticket.problem;
    if (plan.drill != nullptr) {
      GraphKernels& kernels = graphs_.kernels(call.backend);
      const Target target{problem.out, {}, problem.out.dtype, drill_kind(ticket)};
      const auto armed = graphs_.drills().arm(*plan.drill, target, call.backend, kernels,
                                              call.stream, written_extent(problem));
      kernels.spoil(problem.out, armed.get(), call.stream);
    } else if (!graphs_.admit(call)) {
      return;
    }
    graphs_.add(call, route_of(problem), blocks_in(problem), [&](Draw* draw) {
      plan.device->kernels->check(ticket, call.backend, session_->host(), nullptr, draw);
    });
  }

  static void describe_arithmetic(ProductTicket& ticket, const Product& call,
                                  const ProductDevice& device, const Mode& mode) {
    const Backend& backend = device.executor.backend();
    // FP8 goes through tensor cores on a GPU, and through fp32 on the CPU.
    const DType fp8_like =
        backend.device().kind == DeviceKind::kCuda ? DType::kBFloat16 : DType::kFloat32;
    const DType dtype = call.a.fp8 != Fp8::kNone ? fp8_like : call.a.values.dtype;
    const int allowed = std::min<int>(mode.fp32_fraction_bits, call.always_tf32 ? kTf32Bits : 23);
    const int bits = dtype == DType::kFloat32 ? allowed : 23;
    model_round_off(ticket, call, backend,
                    device.executor.kernels().arithmetic(Route::kOwn, dtype, bits), bits);
  }

  void spoil(const ProductPlan& plan, const ProductTicket& ticket) {
    Backend& backend = plan.device->executor.backend();
    const Stream stream = plan.device->executor.stream();
    const Matrices out = written_part(ticket.problem, backend, stream);
    const Target target{out, {}, out.dtype, drill_kind(ticket)};
    if (const auto fault = session_->injector().aim(*plan.shot, target, backend, stream))
      backend.spoil(out, *fault, stream);
  }

  ProductDevice* device_for(Device device) {
    Backend* backend = session_->devices().get(device);
    if (backend == nullptr) return nullptr;
    const std::scoped_lock lock(mutex_);
    auto& state = devices_[Devices::slot(device)];
    if (!state) state = std::make_unique<ProductDevice>(*backend, session_->host());
    return state.get();
  }

  void warn(const std::exception& error) {
    session_->warnings().warn("a matmul could not be checked", error.what());
  }

  std::shared_ptr<Session> session_;
  GraphChecks& graphs_;
  std::mutex mutex_;
  std::array<std::unique_ptr<ProductDevice>, Devices::kSlots> devices_;
};

ProductCheck::ProductCheck(std::unique_ptr<ProductPlan> plan) : plan_(std::move(plan)) {}
ProductCheck::ProductCheck() = default;
ProductCheck::ProductCheck(ProductCheck&&) noexcept = default;
ProductCheck& ProductCheck::operator=(ProductCheck&&) noexcept = default;
ProductCheck::~ProductCheck() = default;

void ProductCheck::keep(const TensorView& out) {
  if (plan_) plan_->checker->keep(*plan_, out);
}

void ProductCheck::note_race() {
  if (plan_) plan_->site->raced = true;
}

void ProductCheck::finish(const ProductOperator& op, const Product& call) {
  if (const auto plan = std::move(plan_)) plan->checker->finish(*plan, op, call);
}

void ProductCheck::skip(std::string_view reason) {
  if (const auto plan = std::move(plan_)) plan->checker->skip(reason, plan->flops);
}

ProductSensor::ProductSensor(Guard& guard)
    : checker_(std::make_unique<ProductChecker>(guard.session())) {}
ProductSensor::~ProductSensor() = default;

bool ProductSensor::rests(Device device, double flops) { return checker_->rests(device, flops); }

ProductCheck ProductSensor::begin(const ProductSummary& summary) {
  return ProductCheck(checker_->plan(summary));
}

}  // namespace aegis
