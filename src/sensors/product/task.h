// The verification of one flagged tile of a product.
#pragma once

#include "sensors/matmul/task.h"

namespace aegis {

/// Null if the letter is one of the matmul sensor's others.
std::unique_ptr<Task> open_product(Session& session, Executor& executor, RoundOffRecord& record,
                                   const Delivery& delivery);

}  // namespace aegis
