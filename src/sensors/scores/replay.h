#pragma once

#include "replay/replayer.h"

namespace aegis {

extern const Replayer kScoresReplayer;

}  // namespace aegis
