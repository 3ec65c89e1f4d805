#pragma once

#include "aegis/recompute.h"
#include "core/session.h"

namespace aegis {

/// Gives the drill its chance at a tensor in memory, if that is dense and has a type that faults
/// are defined for.
void drill_tensor(Session& session, const RawTensor& tensor, std::string_view part, int64_t step);

}  // namespace aegis
