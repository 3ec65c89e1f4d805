#pragma once

#include "replay/replayer.h"

namespace aegis {

extern const Replayer kAttentionReplayer;

namespace attention {

/// The wrong elements that a finding lists, for `Replayer::show`. `dtype` is that of the call.
Json saved_elements(const Json& finding, DType dtype);

}  // namespace attention

}  // namespace aegis
