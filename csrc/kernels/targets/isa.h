// The kernels of one instruction set.
#pragma once

#include <vector>

#include "kernels/base/cpu_features.h"
#include "kernels/convolution/convolution.h"

namespace qops {

struct Isa {
  const char* name;
  CpuFeatures required_features;
  const AffineKernels* affine;
  const CastKernels* casts;
  const GemmRegistry* gemm;
  // Each sets the plan's scratch_bytes and run_tasks.
  void (*assign_winograd_worker)(Plan&, const ConvolutionOperands&);
  void (*assign_depthwise_worker)(Plan&, const ConvolutionOperands&);
};

// All that this architecture has, and those that this CPU can run. Both start with the portable one, and go
// from slowest to fastest.
std::span<const Isa* const> get_all_isas();
std::vector<const Isa*> get_available_isas();

}  // namespace qops
