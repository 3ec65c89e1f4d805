#include "aegis/ranks.h"

#include "core/text.h"
#include "ranks/watchdog.h"
#include "sensors/outlier/sensor.h"
#include "sensors/replica/sensor.h"

namespace aegis {
namespace {

template <typename Kind>
Kind* attach(Session& session, SensorId id, Exchange& exchange) {
  auto owner = std::make_unique<Kind>(session, exchange);
  Kind* sensor = owner.get();
  session.attach(id, std::move(owner));
  exchange.add(*sensor);
  return sensor;
}

}  // namespace

/// The session owns the exchange and the sensors.
struct Ranks::State {
  std::shared_ptr<Session> session;
  std::shared_ptr<Watchdog> watchdog;
  Exchange* exchange = nullptr;
  ReplicaSensor* replicas = nullptr;
  OutlierSensor* outliers = nullptr;
};

Ranks::Ranks(Guard& guard, RanksOptions options) : state_(std::make_unique<State>()) {
  if (!(options.gate_seconds > 0 && options.gate_seconds <= 1e6))
    throw std::invalid_argument(concat("the gate cannot wait for ", options.gate_seconds, " s"));
  Session& session = *guard.session();
  state_->session = guard.session();
  state_->watchdog = std::make_shared<Watchdog>(session, std::move(options.end_process));
  auto exchange = std::make_unique<Exchange>(session, options.gate_seconds,
                                             [watchdog = std::weak_ptr(state_->watchdog)] {
                                               if (const auto alive = watchdog.lock())
                                                 alive->start();
                                             });
  state_->exchange = exchange.get();
  state_->replicas = attach<ReplicaSensor>(session, SensorId::kReplica, *exchange);
  state_->outliers = attach<OutlierSensor>(session, SensorId::kOutlier, *exchange);
  session.attach(std::move(exchange));
}

Ranks::~Ranks() = default;

std::string Ranks::join(int rank, int world, const std::string& host) {
  return state_->exchange->join(rank, world, host);
}

std::vector<int> Ranks::strangers() const { return state_->exchange->strangers(); }

void Ranks::introduce(int peer, const std::string& text) {
  state_->exchange->introduce(peer, text);
}

void Ranks::leave(const std::string& why) {
  warn("this rank is not compared with the others, and cannot stop them", why);
  state_->exchange->leave();
}

GroupId Ranks::group(std::span<const int> members) { return state_->exchange->group(members); }

void Ranks::set_data_parallel(GroupId group) { state_->outliers->set_group(group); }

std::optional<Turn> Ranks::turn() const { return state_->replicas->turn(state_->session->step()); }

void Ranks::show(std::span<const Parameter> parameters, Timing timing, int64_t total) {
  state_->replicas->show(parameters, timing, total);
}

void Ranks::count_unchecked(std::string_view reason) {
  state_->session->coverage().unchecked(SensorId::kReplica, reason, 1);
}

bool Ranks::drills_weights() const { return state_->session->injector().aims_at("weight"); }

void Ranks::drill(const RawTensor& weight) { state_->replicas->drill(weight); }

void Ranks::pass_gate(Occasion occasion) { state_->exchange->pass_gate(occasion); }

void Ranks::set_absent(bool absent) { state_->exchange->set_absent(absent); }

void Ranks::warn(std::string_view topic, std::string_view detail) {
  state_->session->warnings().warn(topic, detail);
}

bool Ranks::stop_unnoticed() const {
  const Session& session = *state_->session;
  return state_->exchange->stopping() && session.options().on_sdc == OnSdc::kStop &&
         !session.stop_was_noticed();
}

Traffic Ranks::traffic() const { return state_->exchange->traffic(); }

}  // namespace aegis
