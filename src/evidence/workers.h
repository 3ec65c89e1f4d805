// Caps the files of forked workers, of which a data loader starts new ones for every epoch.
#pragma once

#include <cstdint>

namespace aegis {

inline constexpr int64_t kMostRecordedWorkers = 64;

/// Call it when this process starts a journal.
void start_counting_workers();

/// Whether this process is a worker past the cap. It still checks, and stores what it finds.
bool is_surplus_worker();

/// How many such workers descend from this process.
int64_t surplus_workers();

}  // namespace aegis
