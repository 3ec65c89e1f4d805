#include "inject/drill.h"

#include <algorithm>
#include <limits>
#include <set>
#include <stdexcept>
#include <tuple>

#include "core/text.h"

namespace aegis {
namespace {

constexpr std::string_view kSites[] = {
    "matmul",       "matmul:forward", "matmul:dgrad",      "matmul:wgrad",  //
    "store",        "store:forward",  "store:dgrad",       "store:wgrad",   //
    "attention",    "attention:O",    "attention:dQ",      "attention:dK",
    "attention:dV",                                                                //
    "saved",        "recompute",      "recompute:forward", "recompute:recompute",  //
    "scores",       "scores:forward", "scores:backward",   "weight",
};

constexpr double kHuge = std::numeric_limits<double>::max();

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(concat("bad drill: ", parts...));
}

/// The text before the separator, and the text after it.
std::pair<std::string_view, std::string_view> split(std::string_view text, char separator) {
  const size_t at = text.find(separator);
  return {trimmed(text.substr(0, at)),
          at == std::string_view::npos ? "" : trimmed(text.substr(at + 1))};
}

template <typename Number>
Number number(std::string_view text, Number low, Number high, std::string_view name,
              std::string_view expected) {
  const auto value = parse_number<Number>(text);
  if (!value || !(*value >= low && *value <= high))
    refuse(name, " needs ", expected, "; got '", text, "'");
  return *value;
}

int64_t whole_number(std::string_view text, std::string_view name) {
  return number<int64_t>(text, 0, INT64_MAX, name, "a whole number, 0 or more");
}

void parse_site(std::string_view text, Drill& drill) {
  if (std::ranges::find(kSites, text) == std::end(kSites)) {
    std::string known;
    for (const std::string_view site : kSites) known += concat(known.empty() ? "" : ", ", site);
    refuse("unknown site '", text, "'; the sites are ", known);
  }
  std::tie(drill.site, drill.part) = split(text, ':');
}

void parse_value(std::string_view text, Drill& drill) {
  using enum Fault::Effect;
  const auto [name, argument] = split(text, ':');
  Fault& fault = drill.fault;
  if (name == "bit") {
    fault.mask = 1U << number(argument, 0, 31, "bit:N", "a bit of the fp32 pattern, 0 to 31");
  } else if (name == "bits") {
    drill.random_bits = number(argument, 1, 32, "bits:N", "a count from 1 to 32");
  } else if (name == "scale" || name == "add") {
    fault.effect = name == "add" ? kAdd : kScale;
    fault.amount = number(argument, -kHuge, kHuge, concat(name, ":F"), "a finite number");
  } else if (text == "sign") {
    fault.mask = 1U << 31;
  } else if (text == "zero" || text == "nan" || text == "inf") {
    fault.effect = kSet;
    fault.amount = text == "zero" ? 0 : text == "nan" ? NAN : INFINITY;
  } else if (text == "unwritten") {
    fault.effect = kUnwritten;
  } else {
    refuse("unknown value '", text,
           "'; the values are bit:N, bits:N, zero, unwritten, sign, nan, inf, scale:F, add:F");
  }
}

void parse_shape(std::string_view text, Fault& fault) {
  using enum Fault::Shape;
  const auto [name, argument] = split(text, ':');
  if (name == "stride") {
    fault.shape = kStride;
    fault.extent = number<int64_t>(argument, 1, INT64_MAX, "stride:N", "a whole number, 1 or more");
  } else if (name == "sm") {
    fault.shape = kSm;
    fault.extent = whole_number(argument, "sm:N");
  } else if (text == "element" || text == "run4" || text == "block") {
    fault.shape = text == "element" ? kElement : text == "run4" ? kRun4 : kPartOfBlock;
  } else {
    refuse("unknown shape '", text, "'; the shapes are element, run4, stride:N, block, sm:N");
  }
}

void parse_item(std::string_view key, std::string_view text, Drill& drill) {
  if (key == "site") {
    parse_site(text, drill);
  } else if (key == "value") {
    parse_value(text, drill);
  } else if (key == "shape") {
    parse_shape(text, drill.fault);
  } else if (key == "step") {
    drill.step = whole_number(text, key);
  } else if (key == "rate") {
    drill.rate =
        number(text, std::numeric_limits<double>::min(), 1.0, key, "a chance above 0 and up to 1");
  } else if (key == "always") {
    if (!text.empty()) refuse("always takes no value; got '", text, "'");
    drill.always = true;
  } else if (key == "range") {
    const auto [low, high] = split(text, ':');
    drill.fault.low = number(low, 0.0, kHuge, "range=LO:HI", "magnitudes, 0 or more");
    drill.fault.high =
        number<double>(high, drill.fault.low, INFINITY, "range=LO:HI", "a HI of at least LO");
  } else if (key == "rank") {
    drill.rank = number(text, 0, INT32_MAX, key, "a whole number, 0 or more");
  } else if (key == "seed") {
    drill.seed = whole_number(text, key);
  } else {
    refuse("unknown key '", key,
           "'; the keys are site, value, shape, step, rate, always, range, rank, seed");
  }
}

}  // namespace

Drill parse_drill(std::string_view spec) {
  Drill drill;
  drill.fault.mask = 1U << 22;
  std::set<std::string_view> given;
  while (!spec.empty()) {
    const auto [item, rest] = split(spec, ',');
    spec = rest;
    if (item.empty()) continue;
    const auto [key, text] = split(item, '=');
    parse_item(key, text, drill);
    if (!given.insert(key).second) refuse(key, " is given twice");
  }
  if (drill.site.empty()) refuse("it names no site, such as site=matmul");
  if (drill.always && drill.rate) refuse("always and rate exclude each other");
  if (!drill.step && !drill.rate && !drill.always) {
    if (!given.contains("range"))
      refuse("it does not say when to fire; add step=N, rate=P or always");
    drill.rate = 1;
  }
  return drill;
}

}  // namespace aegis
