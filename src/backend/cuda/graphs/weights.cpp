#include "backend/cuda/graphs/weights.h"

#include <vector>

#include "backend/cuda/memory.h"

namespace aegis::gpu {

const Weights* DeviceWeights::get(Context context) {
  std::call_once(once_, [&] {
    std::vector<Weights> all(kWeightDraws);
    for (uint32_t draw = 0; draw < kWeightDraws; ++draw) all[draw] = weights_for(draw);
    Memory memory(context);
    memory.keep_forever();
    all_ = reinterpret_cast<Weights*>(memory.on_device(all.size() * sizeof(Weights), all.data()));
  });
  return all_;
}

}  // namespace aegis::gpu
