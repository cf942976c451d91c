// Instantiates the matrix kernels for the translation unit's instruction set.
#pragma once

#include "kernels/convolution/depthwise.h"
#include "kernels/convolution/winograd.h"
#include "kernels/gemm/registry.h"
#include "kernels/targets/isa.h"

namespace qops {
namespace {

constexpr Isa make_isa(const char* name, CpuFeatures required_features, const AffineKernels* affine,
                       const CastKernels* casts) {
  return {.name = name,
          .required_features = required_features,
          .affine = affine,
          .casts = casts,
          .gemm = &kGemmRegistry,
          .assign_winograd_worker = assign_worker<WinogradWorker>,
          .assign_depthwise_worker = assign_worker<DepthwiseWorker>};
}

}  // namespace
}  // namespace qops
