#include "core/log.h"

#include <algorithm>
#include <cstdio>
#include <exception>

#include "aegis/interrupted.h"
#include "core/text.h"

namespace aegis {
namespace {

/// Whether the caller is in the handler of an `Interrupted`, which is no failure of ours.
bool is_handling_an_interrupt() {
  try {
    if (const std::exception_ptr handled = std::current_exception())
      std::rethrow_exception(handled);
  } catch (const Interrupted&) {
    return true;
  } catch (...) {
    return false;
  }
  return false;
}

}  // namespace

void print(std::string_view message) {
  std::string line = concat("aegis-sdc: ", message, "\n");
  // Layer names and paths must not reach a terminal as control codes.
  std::ranges::replace_if(
      line, [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7F; }, '?');
  std::fwrite(line.data(), 1, line.size(), stderr);
}

void Warnings::warn(std::string_view topic, std::string_view detail) {
  if (is_handling_an_interrupt()) return;
  const std::scoped_lock lock(mutex_);
  if (std::ranges::any_of(messages_, [&](const auto& old) { return old.starts_with(topic); }))
    return;
  messages_.push_back(concat(topic, ": ", detail.substr(0, detail.find('\n'))));
  print("warning: " + messages_.back());
}

std::vector<std::string> Warnings::all() const {
  const std::scoped_lock lock(mutex_);
  return messages_;
}

}  // namespace aegis
