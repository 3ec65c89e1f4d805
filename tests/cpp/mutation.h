// Seeded damage to text, bytes and JSON, for the fuzz tests (docs/testing.md).
#pragma once

#include <cstdlib>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "core/json.h"
#include "core/text.h"

namespace aegis::testing {

class Mutator {
 public:
  /// The number of inputs for a test that tries `usual` ones in a quick run.
  static int64_t rounds(int64_t usual) { return usual * setting("AEGIS_FUZZ_TIMES"); }

  size_t below(size_t count) { return random_() % count; }
  const auto& pick(const auto& choices) { return choices[below(std::size(choices))]; }

  /// A few edits, which may bring in pieces of `others`.
  std::string text(std::string value, std::span<const std::string> others = {}) {
    for (size_t edits = 1 + below(3); edits > 0; --edits) {
      const size_t at = below(value.size() + 1);
      const size_t length = below(8);
      switch (below(6)) {
        case 0:
          value.erase(at, below(8) == 0 ? std::string::npos : length);
          break;
        case 1:
          value.insert(at, 1, static_cast<char>(random_()));
          break;
        case 2:
          value.replace(at, length, pick(kWords));
          break;
        case 3:
          value.insert(at, piece_of(others.empty() ? value : pick(others)));
          break;
        default:
          value = bytes(std::move(value));
      }
    }
    return value;
  }

  /// Keeps the length.
  std::string bytes(std::string value) {
    if (value.empty()) return value;
    const size_t at = below(value.size());
    if (below(2) == 0) {
      value[at] = static_cast<char>(value[at] ^ 1 << below(8));
    } else {
      const size_t length = std::min(size_t{1} << below(4), value.size() - at);
      value.replace(at, length, length, pick(std::array{'\0', '\x7F', '\x80', '\xFF'}));
    }
    return value;
  }

  /// Stays well-formed, so that it gets past the parser to the code that reads its members.
  Json json(Json value) {
    for (size_t edits = 1 + below(3); edits > 0; --edits) {
      std::vector<Json*> nodes;
      list(value, nodes);
      Json& node = *pick(nodes);
      if (node.is_structured() && !node.empty() && below(4) != 0) {
        node.erase(std::next(node.begin(), static_cast<ptrdiff_t>(below(node.size()))));
      } else if (node.is_number() && below(4) != 0) {
        node = Json::parse(pick(kNumbers));
      } else if (node.is_boolean() && below(2) == 0) {
        node = !node.get<bool>();
      } else {
        node = below(2) == 0 ? Json(*pick(nodes)) : Json::parse(pick(kValues));
      }
    }
    return value;
  }

 private:
  static constexpr const char* kNumbers[] = {"0",
                                             "1",
                                             "-1",
                                             "2",
                                             "3",
                                             "127",
                                             "128",
                                             "129",
                                             "255",
                                             "65536",
                                             "0.5",
                                             "1e308",
                                             "-1e308",
                                             "5e-324",
                                             "2147483647",
                                             "2147483648",
                                             "-2147483648",
                                             "9223372036854775807",
                                             "-9223372036854775808",
                                             "18446744073709551615"};
  static constexpr const char* kValues[] = {
      "null", "true",       "7",     "[]",       "{}",
      "[[]]", R"({"":{}})", R"("")", R"("nan")", R"("\u0000\u001b\n")"};
  static constexpr const char* kWords[] = {"nan",
                                           "inf",
                                           "-",
                                           "-0",
                                           "1e999",
                                           "1e-999",
                                           "0x10",
                                           "9223372036854775807",
                                           "99999999999999999999",
                                           "%",
                                           ",",
                                           ":",
                                           "=",
                                           " ",
                                           "\n",
                                           "\"",
                                           "[",
                                           "{"};

  static int64_t setting(const char* name) {
    const char* given = std::getenv(name);
    return given == nullptr ? 1 : parse_number<int64_t>(given).value();
  }

  static void list(Json& node, std::vector<Json*>& nodes) {
    nodes.push_back(&node);
    if (!node.is_structured()) return;
    for (Json& child : node) list(child, nodes);
  }

  std::string piece_of(const std::string& whole) {
    const size_t at = below(whole.size() + 1);
    return whole.substr(at, below(24));
  }

  std::mt19937_64 random_{static_cast<uint64_t>(setting("AEGIS_FUZZ_SEED"))};
};

}  // namespace aegis::testing
