#include "sensors/matmul/task.h"

#include "aegis/round_off.h"
#include "core/json_number.h"
#include "sensors/matmul/call.h"

namespace aegis {
namespace {

/// Multiples of the tolerance, and of the largest round-off so far, that make a signal strong.
constexpr double kStrongScore = 256;
constexpr double kStrongMargin = 16;
constexpr size_t kElementsListed = 8;

Json to_json(const Sum& sum) { return {{"value", sum.value}, {"energy", sum.energy}}; }

Json to_json(const BlockSums& sums) {
  return {{"product", to_json(sums.product)},
          {"addend", to_json(sums.addend)},
          {"accumulator", to_json(sums.accumulator)},
          {"stored", to_json(sums.stored)}};
}

/// For each row of the block with a marked element, one bit per column in hexadecimal, the first
/// column in the first digit's highest bit.
Json draw_rows(const BlockMask& elements) {
  Json rows = Json::object();
  for (int row = 0; row < kBlock; ++row) {
    std::string digits;
    for (int col = 0; col < kBlock; col += 4) {
      int digit = 0;
      for (int bit = 0; bit < 4; ++bit) digit = 2 * digit + elements[row * kBlock + col + bit];
      digits += "0123456789abcdef"[digit];
    }
    if (digits.find_first_not_of('0') != std::string::npos) rows[std::to_string(row)] = digits;
  }
  return rows;
}

Matrices weights_row(uint32_t draw) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): bundles only read.
  return Matrices::dense(const_cast<float*>(weights_for(draw).values), DType::kFloat32, 1, 1,
                         kBlock);
}

}  // namespace

uint64_t drill_kind(const Ticket& ticket) {
  return hash_of(kind_of(ticket.call, ticket.mode), ticket.route);
}

void RoundOffRecord::dismissed(double score) {
  if (is_finite(score)) {
    highest_ = std::max(highest_, score);
  } else {
    overflowed_ = true;
  }
}

bool RoundOffRecord::is_strong(const Flag& flag) const {
  if (is_finite(flag.score)) return flag.score > std::max(kStrongScore, kStrongMargin * highest_);
  // Overflow is routine in fp16, and elsewhere once the products come near the end of the range.
  const DType dtype = flag.ticket.call.a.dtype;
  return !overflowed_ && dtype != DType::kFloat16 &&
         flag.sums.product.energy + flag.sums.addend.energy < 1e60;
}

MatmulTask::MatmulTask(Session& session, Executor& executor, RoundOffRecord& record,
                       const Flag& flag, std::byte* evidence)
    : session_(session),
      executor_(executor),
      record_(record),
      flag_(flag),
      site_(session.sites().at(flag.ticket.site)) {
  if (evidence == nullptr) return;
  Operands whole = operands_of(flag.ticket.call);
  const Matrices& out = whole.out;
  // Only the layout matters here, which is that of the views that the kernel copied from.
  if (is_in_place(flag.ticket.call) && whole.addend.present()) {
    whole.addend = Matrices::dense(out.data, out.dtype, out.batch, out.rows, out.cols);
  }
  if (flag.ticket.route == Route::kWide) {
    whole.accumulator = Matrices::dense(out.data, DType::kFloat32, out.batch, out.rows, out.cols);
  }
  const Operands source = block_of(whole, flag.block);
  block_ = PackedBlock(source, evidence).parts;
  torn_ = is_torn(source.a, block_.a) || is_torn(source.b, block_.b) ||
          is_torn(source.addend, block_.addend);
}

std::optional<Outcome> MatmulTask::examine() {
  urgency_ = flag_.score;
  if (!block_.out.present()) return std::nullopt;
  const bool wrong =
      reference_.emplace(block_, flag_.ticket).wrong(block_.out, block_.accumulator).any();
  if (wrong) {
    urgency_ = INFINITY;
  } else if (!is_finite(flag_.score)) {
    bool overflowed = false;
    for_each_position(block_.out,
                      [&](Position at) { overflowed |= !is_finite(block_.out.value(at)); });
    // The reference allows it, so this is the program's own overflow, and no reason to widen.
    if (overflowed || block_.out.dtype == DType::kFloat64) {
      record_.dismissed(flag_.score);
      return Dismissed{};
    }
  }
  return std::nullopt;
}

Task::Replay MatmulTask::start_replay() {
  if (!reference_) return Replay::kImpossible;
  Backend& backend = executor_.backend();
  const Stream stream = executor_.stream();
  if (backend.capturing(stream) || session_.mode(backend).digest != flag_.ticket.mode)
    return Replay::kLater;
  const Readback<Runs>& runs = runs_.emplace(backend);
  try {
    enqueue_replays(stream);
    runs->complete = true;
  } catch (const std::exception& error) {
    // What was enqueued may still read the arena, so the task waits for it all the same.
    session_.warnings().warn("a flagged matmul could not be replayed", error.what());
  }
  runs.seal(stream);
  return Replay::kStarted;
}

void MatmulTask::enqueue_replays(Stream stream) {
  // A block run alone would get another kernel and another order, so it runs in the full shape.
  Backend& backend = executor_.backend();
  const StandIn stand_in = executor_.stand_in(flag_.ticket.call);
  Job job;
  job.goal = Job::Goal::kInspect;
  job.ticket = flag_.ticket;
  job.ticket.call = stand_in.call;
  job.operands = operands_of(stand_in.call);
  job.inspected = flag_.block;
  const Operands place = block_of(job.operands, flag_.block);
  backend.copy(place.a, block_.a, stream);
  backend.copy(place.b, block_.b, stream);
  if (block_.addend.present()) backend.copy(place.addend, block_.addend, stream);

  Scratch addend;
  if (is_in_place(stand_in.call) && has_addend(stand_in.call)) {
    addend = executor_.copy_of(job.operands.addend);
    job.operands.addend = addend.view;
  }
  Scratch previous;
  if (const auto fault = session_.injector().stuck(drill_kind(flag_.ticket))) {
    previous = executor_.copy_of(job.operands.out);
    job.fault = *fault;
    job.fault.previous = previous.view;
  }
  for (Run& run : (*runs_)->both) {
    backend.fill(stand_in.call.out.data, 0xFF, stand_in.call.out.span_bytes(), stream);
    job.inspection = &run.inspection;
    executor_.compute(job);
    backend.copy(observe(run).out, place.out, stream);
  }
}

Observation MatmulTask::observe(Run& run) const {
  const Matrices& out = block_.out;
  Observation observation{{}, Matrices::dense(run.out, out.dtype, 1, out.rows, out.cols), {}};
  if (flag_.ticket.route != Route::kOwn) {
    observation.accumulator =
        Matrices::dense(run.inspection.accumulator, DType::kFloat32, 1, kBlock, kBlock)
            .part({}, 1, out.rows, out.cols);
  }
  return observation;
}

Outcome MatmulTask::conclude(bool replayed) {
  std::vector<Observation> replays;
  if (replayed && (*runs_)->complete) {
    for (Run& run : (*runs_)->both) replays.emplace_back(observe(run)).sums = run.inspection.sums;
  }
  const bool may_race = session_.writes_may_race() || site_.raced;
  const bool strong = record_.is_strong(flag_) && !may_race;
  Ruling ruling;
  if (reference_) {
    ruling = rule({flag_, block_, *reference_, replays, may_race, strong, site_.raced, torn_});
  } else if (strong) {
    ruling = {
        Verdict::kSuspect,
        "A matmul's checksum was far beyond round-off, and the arena had no room for the evidence.",
        {}};
  }
  if (ruling.verdict) return case_for(ruling, replays);
  if (replays.empty()) return Unsettled{};
  // No tolerance would have kept the exact comparison quiet.
  if (flag_.store_differs) return Dismissed{};
  record_.dismissed(flag_.score);
  // The site doubles the widening that it is told of.
  site_.tolerance.dismissed(flag_.ticket.widening * widening_after(flag_.score) / 2);
  return Dismissed{};
}

Case MatmulTask::case_for(const Ruling& ruling, std::span<const Observation> replays) const {
  const Ticket& ticket = flag_.ticket;
  const Operands whole = operands_of(ticket.call);
  Case found{*ruling.verdict, &site_, ticket.call.op, ticket.step, ruling.cause, {}, {}};
  found.details = {
      {"dtype", to_string(whole.a.dtype)},
      {"shape",
       {{"batch", whole.out.batch},
        {"m", whole.out.rows},
        {"n", whole.out.cols},
        {"k", whole.a.cols}}},
      {"route", to_string(ticket.route)},
      {"block", {{"batch", flag_.block.batch}, {"row", flag_.block.row}, {"col", flag_.block.col}}},
      {"flagged_blocks", flag_.flagged_blocks},
      {"score", number(flag_.score)},
      {"replayed", !replays.empty()},
      {"result_was_right", ruling.result_was_right},
      {"wrong_elements", ruling.elements.count()},
      {"wrong_rows", draw_rows(ruling.elements)},
      {"elements", list_elements(ruling.elements, replays)}};
  if (flag_.sm >= 0) found.details["sm"] = flag_.sm;
  if (reference_ && found.verdict != Verdict::kUnrepeatable) found.bundle = bundle(replays);
  return found;
}

Json MatmulTask::list_elements(const BlockMask& elements,
                               std::span<const Observation> replays) const {
  Json list = Json::array();
  for_each_position(block_.out, [&](Position at) {
    if (!elements[index_in_block(at)] || list.size() == kElementsListed) return;
    Json element = {{"row", flag_.block.row + at.row},
                    {"col", flag_.block.col + at.col},
                    {"observed", number(block_.out.value(at))},
                    {"reference", number(reference_->output(at))}};
    if (!replays.empty()) element["replay"] = number(replays[0].out.value(at));
    list.push_back(std::move(element));
  });
  return list;
}

Bundle MatmulTask::bundle(std::span<const Observation> replays) const {
  const Ticket& ticket = flag_.ticket;
  Bundle bundle;
  bundle.description = {{"call", to_json(ticket.call)},
                        {"fp32_fraction_bits", ticket.arithmetic.fraction_bits},
                        {"narrow_partial_sums", ticket.arithmetic.narrow_partial_sums},
                        {"sums", to_json(flag_.sums)}};
  bundle.tensors = {{"a", block_.a},
                    {"b", block_.b},
                    {"addend", block_.addend},
                    {"out", block_.out},
                    {"accumulator", block_.accumulator},
                    {"row_weights", weights_row(ticket.row_weights)},
                    {"col_weights", weights_row(ticket.col_weights)}};
  if (!replays.empty()) {
    bundle.description["replay_sums"] = to_json(replays[0].sums);
    bundle.tensors.emplace_back("replay_out", replays[0].out);
    bundle.tensors.emplace_back("replay_accumulator", replays[0].accumulator);
  }
  std::erase_if(bundle.tensors, [](const auto& named) { return !named.second.present(); });
  return bundle;
}

}  // namespace aegis
