// Between the program's description of a product and the kernels'.
#pragma once

#include "sensors/product/kernels.h"

namespace aegis {

/// Keeps the strides of dimensions of one element, which the program's kernel may inspect.
Matrices matrices_of(const TensorView& view);

/// Whether shapes, types, scales and devices fit together, so that kernels stay inside the tensors.
bool is_well_formed(const Product& call, Device device);

ProductProblem problem_of(const Product& call);
/// The reverse, for a replay.
Product call_of(const ProductTicket& ticket, Device device);

/// Calls that share the fault of an `always` drill.
uint64_t drill_kind(const ProductTicket& ticket);

/// Sets the ticket's arithmetic and tolerance. `plain` is how the device adds such operands in
/// other matmuls, and `fraction_bits` is what the kernel may keep of fp32 ones.
void model_round_off(ProductTicket& ticket, const Product& call, const Backend& backend,
                     Arithmetic plain, int fraction_bits);

}  // namespace aegis
