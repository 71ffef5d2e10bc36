// Compiles every kernel against the primitives that the including file has defined.
// isa_portable.cpp says what each primitive means.
#pragma once

namespace exlkit {
namespace {
constexpr ptrdiff_t kPrefetchDistance = 1536;
}
}  // namespace exlkit

#include "elementwise.h"

#include "activations.h"
#include "floats.h"
#include "quantized.h"

#include "attention.h"

namespace exlkit {
namespace {
constexpr KernelTable kTable = {kName,     quantize_row, quantized_strip, float_strip, attend,
                                to_halves, rms_norm,     gated_silu,      read_through};
}
}  // namespace exlkit
