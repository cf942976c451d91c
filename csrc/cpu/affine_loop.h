// Runs an affine kernel over operands of any strides, on torch's threads.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include "kernels/base/float_mode.h"
#include "kernels/elementwise/affine_kernels.h"

namespace qops {

// Its sizes broadcast to those of the result. An unused slot has no data.
struct LoopOperand {
  const uint8_t* data = nullptr;
  int64_t element_size = 0;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
};
using LoopOperands = std::array<LoopOperand, kSlots>;

using TileFunction = c10::function_ref<void(const AffineTile&)>;

void run_affine_kernel(TileFunction kernel, const AffineSpec& spec, const LoopOperands& operands,
                       FloatMode::Mode mode);

}  // namespace qops
