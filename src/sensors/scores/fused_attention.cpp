// The scores sensor: decides which calls of the fused kernels are checked, and pairs their passes.
#include "aegis/fused_attention.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "core/text.h"
#include "sensors/attention/call.h"
#include "sensors/scores/call.h"
#include "sensors/scores/task.h"

namespace aegis {
namespace scores {

struct Record {
  std::weak_ptr<KernelSet> maker;
  uint64_t shape = 0;
  Site* site = nullptr;
  int64_t step = 0;
  Draw draw;
  /// Null if the call is unchecked, and then `reason` says why.
  std::shared_ptr<uint64_t> ledger;
  const char* reason = "check failed";
  /// For a recomputation: the site's latest first pass in this step, which may be its own.
  std::shared_ptr<const Record> likely_first;
};

class Checker final : public Sensor {
 public:
  Checker(Session& session, std::shared_ptr<KernelSet> kernels)
      : session_(session),
        services_{session, std::move(kernels), {session.injector(), session.options().inject}, {}} {
  }

  FusedAttention::Receipt forward(const Lane& lane, Call call, Where where) {
    auto record = std::make_shared<Record>();
    record->maker = services_.kernels;
    record->shape = shape_of(call.problem);
    record->step = session_.step();
    Meter meter;
    shielded([&] {
      const bool drawn = decide(*record, lane, call.problem, where);
      meter = time_pass(*record, call, Pass::kForward, drawn);
      if (drawn) record->ledger = lane.zeros(Ledger::words(call.problem));
      pair_up(record, where.pass);
    });
    if (record->ledger) call.draw = record->draw;
    run(lane, call, Pass::kForward, record->ledger.get(), Ledger::words(call.problem));
    return record;
  }

  void backward(const Lane& lane, Call call, bool same_memory, const Record* record,
                const Record* first) {
    const Problem& problem = call.problem;
    if (first == nullptr && record != nullptr) first = record->likely_first.get();
    if (!fits(first, problem) || first == record) first = nullptr;
    if (!fits(record, problem)) {
      record = std::exchange(first, nullptr);
      same_memory = false;
    }
    const double work = attention::flops_of(problem);
    const char* reason = record == nullptr ? "its forward pass is unknown" : record->reason;
    std::shared_ptr<uint64_t> tables;
    Meter pass_meter;
    shielded([&] {
      if (record == nullptr) return;
      if (lane.backend.capturing(lane.stream)) {
        reason = kCaptured;
        return;
      }
      pass_meter = time_pass(*record, call, Pass::kBackward, record->ledger != nullptr);
      if (!record->ledger) return;
      tables = lane.zeros(table_words(problem));
      call.draw = record->draw;
    });
    run(lane, call, Pass::kBackward, tables.get(), table_words(problem));
    pass_meter.stop();
    const auto compare = [&] {
      [[maybe_unused]] const Meter meter = session_.governor().time_check(*record->site, work);
      judge(lane, problem, *record, first, same_memory, tables.get());
    };
    if (!tables || !shielded(compare))
      return session_.coverage().unchecked(SensorId::kScores, reason, work);
    session_.coverage().checked(SensorId::kScores, "fingerprint+identities", work,
                                blocks_of(problem));
  }

  std::unique_ptr<Task> open(const Delivery& delivery, Backend& backend) override {
    const auto flag = delivery.body<Flag>();
    return (flag.mismatch() ? make_block_task : make_group_task)(services_, backend, flag,
                                                                 delivery.evidence);
  }

 private:
  static constexpr const char* kCaptured = "captured in a CUDA graph";

  template <typename Work>
  bool shielded(const Work& work) {
    try {
      work();
      return true;
    } catch (const std::exception& error) {
      session_.warnings().warn("a fused attention call could not be checked", error.what());
      return false;
    }
  }

  [[nodiscard]] bool fits(const Record* record, const Problem& problem) const {
    return record != nullptr && record->maker.lock() == services_.kernels &&
           record->shape == shape_of(problem);
  }

  /// A compiled graph drops its first pass's receipt. A wrong guess at it is harmless, since the
  /// verifier sees that Q or K differs.
  void pair_up(const std::shared_ptr<Record>& record, Pass pass) {
    std::shared_ptr<const Record> latest = pass == Pass::kForward ? record : nullptr;
    {
      const std::scoped_lock lock(mutex_);
      std::swap(latest, first_passes_[record->site->id]);
    }
    if (pass != Pass::kForward && latest && latest->step == record->step)
      record->likely_first = std::move(latest);
  }

  /// The checks are inside the kernels, so they cost what a checked pass takes beyond an unchecked
  /// one.
  Meter time_pass(const Record& record, const Call& call, Pass pass, bool checked) {
    const Injector& injector = session_.injector();
    if (record.site == nullptr || injector.aims_at("scores") || injector.aims_at("attention"))
      return {};
    const uint64_t form = hash_of(pass, call.causal(), call.problem.packed(),
                                  std::bit_width(static_cast<uint64_t>(call.problem.keys)));
    return session_.governor().time_span(checked ? Span::kReplacement : Span::kBaseline,
                                         *record.site, attention::flops_of(call.problem), form);
  }

  /// Returns whether the call is to be checked.
  bool decide(Record& record, const Lane& lane, const Problem& problem, Where where) {
    record.site =
        &session_.sites().find({SensorId::kScores, where.layer, "attention", lane.backend.device(),
                                hash_of(problem.dtype(), problem.width)});
    const SiteMemory::Entry known = services_.sites.read(record.site->id);
    if (known.unrepeatable) {
      record.reason = "inputs change between the passes";
    } else if (lane.backend.capturing(lane.stream)) {
      record.reason = kCaptured;
    } else if (record.draw = draw_for(record, known, where.pass, problem); !record.draw.any()) {
      record.reason = "not sampled";
    }
    return record.draw.any();
  }

  /// All groups of a call or none, so that no SM waits for another's checks.
  Draw draw_for(const Record& record, const SiteMemory::Entry& known, Pass pass,
                const Problem& problem) {
    if (pass != Pass::kForward && known.drawn_step == record.step) return known.draw;
    const auto bits =
        session_.governor().admit(*record.site, record.step, attention::flops_of(problem));
    const Draw draw = bits ? Draw{*bits, 1} : Draw{};
    if (pass == Pass::kForward) {
      services_.sites.change(record.site->id, [&](SiteMemory::Entry& site) {
        site.drawn_step = record.step;
        site.draw = draw;
      });
    }
    return draw;
  }

  /// Runs one pass, with the drill's fault if one is due.
  void run(const Lane& lane, Call call, Pass pass, uint64_t* words, int64_t count) {
    const auto launch = [&] {
      pass == Pass::kForward ? lane.forward(call, words) : lane.backward(call, words);
    };
    if (!session_.injector().active() || lane.backend.capturing(lane.stream)) return launch();
    Drills& drills = services_.drills;
    shielded([&] {
      call.strike = drills.at_scores(lane, call.problem, pass, session_.step()).value_or(Strike{});
    });
    launch();
    std::optional<Strike> strike;
    shielded([&] { strike = drills.at_results(lane, call.problem, pass, session_.step()); });
    if (!strike) return;
    call.strike = *strike;
    if (words != nullptr) lane.backend.fill(words, 0, count * sizeof(uint64_t), lane.stream);
    launch();
  }

  void judge(const Lane& lane, const Problem& problem, const Record& record, const Record* first,
             bool same_memory, uint64_t* tables) {
    Site& site = *record.site;
    const SiteMemory::Entry known = services_.sites.read(site.id);
    services_.sites.change(site.id, [&](SiteMemory::Entry& entry) {
      entry.first_checked_step = least(entry.first_checked_step, record.step);
    });
    const auto compare = [&](const Ticket& ticket, const Record& with) {
      Judgement judgement = judgement_of(ticket, with.draw, with.ledger.get(), tables);
      judgement.outbox = lane.backend.outbox();
      lane.kernels.judge(judgement, lane.stream);
    };
    Ticket ticket{.problem = problem,
                  .arithmetic = lane.kernels.arithmetic(),
                  .same_memory = same_memory,
                  .proven = known.first_checked_step < record.step,
                  .widening = site.tolerance.next(),
                  .site = site.id,
                  .step = record.step};
    compare(ticket, record);
    if (first == nullptr || !first->ledger || known.first_pass_differs) return;
    ticket.same_memory = false;
    ticket.recomputed = true;
    ticket.widening = INFINITY;
    ticket.step = first->step;
    compare(ticket, *first);
  }

  Session& session_;
  Services services_;
  std::mutex mutex_;
  /// By site.
  std::unordered_map<uint32_t, std::shared_ptr<const Record>> first_passes_;
};

}  // namespace scores

FusedAttention::FusedAttention(std::shared_ptr<Host> host)
    : kernels_(std::make_shared<scores::KernelSet>(std::move(host))) {}

FusedAttention::FusedAttention(Guard& guard)
    : session_(guard.session()),
      kernels_(std::make_shared<scores::KernelSet>(session_->devices(), session_->host(),
                                                   session_->warnings())) {
  auto checker = std::make_unique<scores::Checker>(*session_, kernels_);
  checker_ = checker.get();
  session_->attach(SensorId::kScores, std::move(checker));
}

bool FusedAttention::runs_on(Device device) { return kernels_->has(device); }

void FusedAttention::infer(const Attention& call) {
  kernels_->lane(call.q.device).forward(scores::call_of(call, Pass::kForward), nullptr);
}

FusedAttention::Receipt FusedAttention::forward(const Attention& call, Where where) {
  const scores::Call checked = scores::call_of(call, Pass::kForward);
  const scores::Lane lane = kernels_->lane(call.q.device);
  if (session_ && session_->enter(where.pass)) return checker_->forward(lane, checked, where);
  lane.forward(checked, nullptr);
  return nullptr;
}

void FusedAttention::backward(const Attention& call, const Receipt& receipt, const Receipt& first) {
  const scores::Call checked = scores::call_of(call, Pass::kBackward);
  const scores::Lane lane = kernels_->lane(call.q.device);
  if (!session_ || !session_->enter(Pass::kBackward)) return lane.backward(checked, nullptr);
  checker_->backward(lane, checked, call.own_forward, receipt.get(), first.get());
}

void FusedAttention::count_fallback(std::string_view reason) {
  if (session_ && session_->enter(Pass::kBackward))
    session_->coverage().unchecked(SensorId::kScores, concat("fell back: ", reason), 0);
}

void FusedAttention::warn(std::string_view topic, std::string_view detail) {
  kernels_->warnings().warn(topic, detail);
}

FusedResiduals FusedAttention::measure(const Attention& call) {
  const scores::Problem problem = scores::call_of(call, Pass::kBackward).problem;
  if (problem.packed()) throw std::invalid_argument("a packed call cannot be measured");
  const scores::Lane lane = kernels_->lane(call.q.device);
  scores::Probe probe(lane, problem, scores::Probe::Copy::kWait);
  probe.run(lane);
  const scores::Assessment found = probe.assessment();
  FusedResiduals residuals{scores::blocks_of(problem), found.mismatches};
  std::ranges::copy(found.identities.of, residuals.identities.begin());
  return residuals;
}

}  // namespace aegis
