#include "aegis/matmul.h"

#include <stdexcept>

#include "core/text.h"
#include "sensors/matmul/call.h"
#include "sensors/matmul/checker.h"

namespace aegis {

MatmulCheck::MatmulCheck(std::unique_ptr<MatmulPlan> plan) : plan_(std::move(plan)) {}
MatmulCheck::MatmulCheck() = default;
MatmulCheck::MatmulCheck(MatmulCheck&&) noexcept = default;
MatmulCheck& MatmulCheck::operator=(MatmulCheck&&) noexcept = default;
MatmulCheck::~MatmulCheck() = default;

bool MatmulCheck::wants_output() const {
  return plan_ && (plan_->job.ticket.route != Route::kOwn || plan_->shot);
}

bool MatmulCheck::compute(const TensorView& out) {
  return wants_output() && plan_->checker->compute(*plan_, out);
}

void MatmulCheck::finish(const TensorView& out) {
  if (plan_) plan_->checker->finish(*plan_, out);
}

void MatmulCheck::note_race() {
  if (plan_) plan_->site->raced = true;
}

MatmulSensor::MatmulSensor(Guard& guard, MatmulKernel kernel) : session_(guard.session()) {
  auto checker = std::make_unique<MatmulChecker>(*session_, std::move(kernel));
  checker_ = checker.get();
  session_->attach(SensorId::kMatmul, std::move(checker));
}

void MatmulSensor::operator()(const Matmul& call, Where where) {
  if (!is_well_formed(call)) {
    throw std::invalid_argument(
        concat("the tensors of a matmul do not fit together: ", to_text(to_json(call))));
  }
  MatmulCheck check = begin(call, where);
  if (check.compute(call.out)) return;
  checker_->own()(call);
  check.finish(call.out);
}

MatmulCheck MatmulSensor::begin(const Matmul& call, Where where) {
  return MatmulCheck(checker_->plan(call, where));
}

bool MatmulSensor::rests(const Matmul& call) { return checker_->rests(call); }

void MatmulSensor::count_unchecked(std::string_view reason) {
  if (session_->enter(Pass::kBackward))
    session_->coverage().unchecked(SensorId::kMatmul, reason, 0);
}

}  // namespace aegis
