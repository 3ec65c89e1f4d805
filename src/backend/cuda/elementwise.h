// The kernels behind `Backend`'s methods of the same names. The device's context must be current.
#pragma once

#include "inject/fault.h"

namespace aegis::gpu {

void launch_fill(void* data, uint8_t byte, size_t bytes, Stream stream);
void launch_copy(const Matrices& to, const Matrices& from, Stream stream);
void launch_compare(const Matrices& a, const Matrices& b, uint32_t* differ, Stream stream);
/// `part` starts at `origin` of the whole that the fault describes. An `armed` fault, in device
/// memory, takes its place, and does nothing without a stage.
void launch_spoil(const Matrices& part, Position origin, const Fault& fault, Stream stream,
                  const Fault* armed = nullptr);
void launch_signal(uint32_t* done, Stream stream);
void launch_stamp(uint64_t* nanoseconds, Stream stream);

}  // namespace aegis::gpu
