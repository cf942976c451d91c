#if defined(__aarch64__)
#define QOPS_NEON
#define QOPS_INT8_DOT
#define QOPS_BFLOAT16_DOT
#include "kernels/targets/target.h"

#if defined(__clang__)
QOPS_TARGET_BEGIN("dotprod,bf16")
#else
QOPS_TARGET_BEGIN("arch=armv8.2-a+dotprod+bf16")
#endif
#include "kernels/targets/matrix_kernels.h"

namespace qops {
extern const AffineKernels kNeonAffineKernels;
extern const CastKernels kNeonCastKernels;
extern constinit const Isa kNeonBf16Isa =
    make_isa("neon_bf16", kNeonDot | kNeonBf16, &kNeonAffineKernels, &kNeonCastKernels);
}  // namespace qops
QOPS_TARGET_END
#endif
