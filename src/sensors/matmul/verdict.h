// The rules that turn a flagged block, its reference and its replays into a verdict.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "aegis/finding.h"
#include "sensors/matmul/reference.h"

namespace aegis {

/// One run of a block, in host memory.
struct Observation {
  BlockSums sums;
  Matrices out;
  Matrices accumulator;  ///< Absent where the route hides it.
};

struct Trail {
  const Flag& flag;
  const Operands& block;
  const Reference& reference;
  /// None, or two.
  std::span<const Observation> replays;
  /// Whether the program may have written the operands while they were in use.
  bool writes_may_race = false;
  /// Whether the score is far beyond any round-off that this process has met.
  bool strong = false;
  /// Whether it is known to do so at this very site.
  bool site_raced = false;
  /// Whether the copy of an operand `is_torn`. A replay cannot give such operands to the kernel.
  bool torn = false;
};

struct Ruling {
  /// Empty for round-off, or for a weak flag that was not replayed.
  std::optional<Verdict> verdict;
  std::string cause;
  /// The elements that the verdict rests on.
  BlockMask elements;
  /// Whether the output that training went on with is known to be right.
  bool result_was_right = false;
};

/// Whether the copy has two values for one address of its source, as when a bias is written while
/// it is copied for each row. Only the layout of `source` is used.
bool is_torn(const Matrices& source, const Matrices& copy);

Ruling rule(const Trail& trail);

}  // namespace aegis
