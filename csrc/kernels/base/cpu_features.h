// The instruction set extensions that this CPU and its operating system support.
#pragma once

#include <cstdint>

namespace qops {

using CpuFeatures = uint32_t;  // a mask of CpuFeature

enum CpuFeature : CpuFeatures {
  kAvx2 = 1 << 0,  // with FMA and F16C
  kAvxVnni = 1 << 1,
  kAvx512 = 1 << 2,  // F, BW, DQ and VL, with BMI2
  kAvx512Vnni = 1 << 3,
  kAvx512Bf16 = 1 << 4,
  kAvx512Vbmi = 1 << 5,
  kNeonDot = 1 << 6,
  kNeonBf16 = 1 << 7,
};

CpuFeatures detect_cpu_features();

}  // namespace qops
