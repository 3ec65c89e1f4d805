#include "aegis/guard.h"

#include "core/session.h"

namespace aegis {

constexpr std::chrono::seconds kLongestWaitAtClose{30};

Guard::Guard(Options options, std::shared_ptr<Host> host)
    : session_(std::make_shared<Session>(std::move(options), std::move(host))) {}

Guard::~Guard() { close(); }

LayerId Guard::layer(std::string_view name) { return session_->sites().layer(name); }

void Guard::expect_concurrent_writes() { session_->expect_concurrent_writes(); }

void Guard::step() { session_->end_step(); }

void Guard::bubble() { session_->bubble(); }
void Guard::verify() { session_->verify(); }

void Guard::close() {
  session_->devices().limit_waits(kLongestWaitAtClose);
  session_->close();
}

int64_t Guard::steps() const { return session_->step(); }

std::vector<Finding> Guard::findings() const { return session_->journal().findings(); }

bool Guard::must_stop() const { return session_->must_stop(); }

std::string Guard::report() const { return session_->report(); }

}  // namespace aegis
