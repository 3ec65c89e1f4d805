// Clocks of CPU time, which leave out what other programs take.
#pragma once

#include <cstdint>
#include <ctime>

namespace aegis {

inline uint64_t cpu_nanoseconds(clockid_t whose) {
  timespec now{};
  clock_gettime(whose, &now);
  return now.tv_sec * uint64_t{1'000'000'000} + now.tv_nsec;
}

inline uint64_t thread_nanoseconds() { return cpu_nanoseconds(CLOCK_THREAD_CPUTIME_ID); }
inline uint64_t process_nanoseconds() { return cpu_nanoseconds(CLOCK_PROCESS_CPUTIME_ID); }

}  // namespace aegis
