#include "sensors/replica/sensor.h"

#include <iomanip>
#include <utility>

#include "core/text.h"
#include "sensors/recompute/drill.h"

namespace aegis {
namespace {

uint64_t key_of(const Parameter& parameter) {
  const RawTensor& weight = parameter.weight;
  uint64_t key = hash_of(parameter.key, weight.element_bytes);
  for (int dim = 0; dim < weight.rank; ++dim) key = hash_of(key, weight.shape[dim]);
  return key;
}

std::string describe(const Parting& parting) {
  std::string others;
  for (const int rank : parting.others) others += concat(others.empty() ? "" : ", ", rank);
  const std::string seen =
      concat("This parameter was equal on its replicas after step ",
             parting.last_equal - parting.look.early, ", and after step ",
             parting.seen - parting.look.early, " it differs from ",
             parting.others.size() == 1 ? concat("that of rank ", others, ". ")
                                        : concat("that of ranks ", others, ", which agree. "));
  if (parting.doubt != nullptr) return seen + parting.doubt;
  return concat(seen,
                "Its gradient, its settings and the other parameters are equal, so the fault is in "
                "its memory, its update or one reduction of its gradient.",
                parting.side == Parting::Side::kTie
                    ? " Two replicas cannot tell which of them is wrong, so both are named."
                    : "");
}

}  // namespace

ReplicaSensor::ReplicaSensor(Session& session, Exchange& exchange)
    : PeerSensor(session, exchange, Message::Kind::kReplicas),
      schedule_(session.options().budget),
      votes_(schedule_) {}

std::optional<Turn> ReplicaSensor::turn(int64_t step) const {
  return exchange_.joined() ? schedule_.turn(step) : std::nullopt;
}

void ReplicaSensor::show(std::span<const Parameter> parameters, Timing timing, int64_t total) {
  if (!session_.enter(Pass::kBackward) || parameters.empty() || !turn(session_.step())) return;
  const Meter meter = session_.governor().time(Cost::kExchanges, parameters.front().weight.device);
  total_ = total;
  const std::vector<Written> writes = writes_.note(parameters, session_.step());
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (writes[index] == Written::kByTheProgram) {
      session_.coverage().unchecked(SensorId::kReplica, "written by the program", 1);
      continue;
    }
    try {
      Taken taken = take(parameters[index], timing, writes[index]);
      const std::scoped_lock lock(pending_mutex_);
      if (shown_.size() == kMostEntries) throw std::runtime_error("there are too many");
      shown_.push_back(std::move(taken));
    } catch (const std::exception& error) {
      session_.warnings().warn("a parameter could not be fingerprinted", error.what());
      session_.coverage().unchecked(SensorId::kReplica, "check failed", 1);
    }
  }
}

void ReplicaSensor::idle() {
  const int64_t step = session_.step() - 1;
  const std::scoped_lock lock(pending_mutex_);
  if (step <= last_turn_ || !turn(step)) return;
  last_turn_ = step;
  // Even an empty report is sent, so that no neighbour waits for one.
  Pending ended{step, std::exchange(shown_, {})};
  if (pending_.size() < kMostRounds) return pending_.push_back(std::move(ended));
  for (size_t look = 0; look < ended.looks.size(); ++look)
    session_.coverage().unchecked(SensorId::kReplica, "queue full", 1);
}

ReplicaSensor::Taken ReplicaSensor::take(const Parameter& parameter, Timing timing,
                                         Written written) {
  const Site& site = session_.sites().find(
      {SensorId::kReplica, parameter.name, "parameter", parameter.weight.device});
  Print weight = print(parameter.weight);
  const std::string& model = session_.devices().get(parameter.weight.device)->identity().model;
  return {{.key = hash_of(key_of(parameter), timing),
           .settings = parameter.settings,
           .site = site.id,
           .group = parameter.group,
           .written = written != Written::kAsUsual,
           .drilled = session_.injector().fired() > 0,
           .early = timing == Timing::kBeforeUpdate,
           .hardware = static_cast<uint16_t>(hash_text(model))},
          std::move(weight),
          parameter.gradient.data != nullptr ? print(parameter.gradient) : nullptr};
}

Print ReplicaSensor::print(const RawTensor& tensor) {
  Backend* backend = session_.devices().get(tensor.device);
  if (backend == nullptr) throw std::runtime_error("the device is not supported");
  Stream stream = session_.host().stream(tensor.device);
  if (backend->capturing(stream)) throw std::runtime_error("a CUDA graph is being captured");
  auto& printer = printers_.at(Devices::slot(tensor.device));
  if (!printer) printer = std::make_unique<Printer>(*backend);
  // In the order of indices, since a rank may change a tensor's layout and keep its values.
  return printer->take(tensor, stream);
}

void ReplicaSensor::drill(const RawTensor& weight) {
  if (!session_.enter(Pass::kBackward)) return;
  try {
    drill_tensor(session_, weight, "", session_.step());
  } catch (const std::exception& error) {
    session_.warnings().warn("the drill failed", error.what());
  }
}

std::optional<Round<Look>> ReplicaSensor::next_round() {
  const auto arrived = [](const Taken& taken) {
    return is_ready(taken.weight) && (!taken.gradient || is_ready(taken.gradient));
  };
  std::unique_lock lock(pending_mutex_);
  if (pending_.empty() || !std::ranges::all_of(pending_.front().looks, arrived))
    return std::nullopt;
  const Pending turn = std::move(pending_.front());
  pending_.pop_front();
  lock.unlock();

  Round<Look> round;
  round.step = turn.step;
  for (const Taken& taken : turn.looks) {
    Look& look = round.mine.emplace_back(taken.look);
    look.weight = taken.weight->value;
    look.gradient = taken.gradient ? taken.gradient->value : 0;
    look.partners = votes_.partners(look.key);
  }
  std::ranges::sort(round.mine, {}, &Look::key);
  for (const int peer : exchange_.all_neighbours()) round.theirs[peer] = std::nullopt;
  return round;
}

std::vector<Look> ReplicaSensor::share_for(int peer, const std::vector<Look>& mine) {
  std::map<GroupId, bool> member;
  std::vector<Look> share;
  for (const Look& look : mine) {
    if (!member.contains(look.group))
      member[look.group] = std::ranges::count(exchange_.neighbours_in(look.group), peer) > 0;
    if (member[look.group]) share.push_back(look);
  }
  return share;
}

void ReplicaSensor::judge(const Round<Look>& round) {
  const Votes::Result result = votes_.observe(round, total_);
  const char* route = schedule_.cycle() == 1 ? "every step" : "in rotation";
  for (const bool compared : result.compared) {
    compared ? session_.coverage().checked(SensorId::kReplica, route, 1, 1)
             : session_.coverage().unchecked(SensorId::kReplica, "no equal replica", 1);
  }
  for (const Parting& parting : result.findings) report(parting);
}

void ReplicaSensor::report(const Parting& parting) {
  const auto hexadecimal = [](uint64_t value) {
    return concat(std::hex, std::setfill('0'), std::setw(16), value);
  };
  Case found;
  found.verdict = parting.verdict;
  found.site = &session_.sites().at(parting.look.site);
  found.op = "optimizer step";
  // The earliest step in which it can have happened.
  found.step = parting.last_equal + 1 - parting.look.early;
  found.cause = describe(parting);
  found.details = {{"seen_at_step", parting.seen},
                   {"other_ranks", parting.others},
                   {"tie", parting.side == Parting::Side::kTie},
                   {"fingerprints", Json::array({hexadecimal(parting.look.weight),
                                                 hexadecimal(parting.their_weight)})}};
  // A rank that is named for its partner's drill must not be taken out of service.
  if (parting.drilled) found.details["drill"] = true;
  session_.settle(std::move(found));
}

void ReplicaSensor::flush(bool closing) {
  std::unique_lock lock(pending_mutex_);
  const bool on_devices = !pending_.empty();
  lock.unlock();
  if (on_devices) session_.devices().synchronize();
  settle_rounds(closing);
}

}  // namespace aegis
