// Lets an adapter count its own time against the budget.
#pragma once

#include "aegis/tensor.h"

namespace aegis {

/// Says whose time the calling thread spends until the end of the scope. Scopes nest, and outside
/// all of them the time is the program's.
class AEGIS_API HookTime {
 public:
  enum class Owner : bool { kProgram, kHook };

  explicit HookTime(Owner owner) : before_(hand_to(owner)) {}
  HookTime(const HookTime&) = delete;
  HookTime& operator=(const HookTime&) = delete;
  ~HookTime() { hand_to(before_); }

  /// The same without a scope. Returns the owner until now.
  static Owner hand_to(Owner owner);
  /// Counts time that no scope can cover, such as a framework's way into a hook.
  static void add(double seconds);
  /// Of all threads, since the process began.
  static double total_seconds();

 private:
  Owner before_;
};

}  // namespace aegis
