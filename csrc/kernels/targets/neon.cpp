#if defined(__aarch64__)
#define QOPS_NEON
#define QOPS_INT8_DOT
#include "kernels/targets/target.h"

#if defined(__clang__)
QOPS_TARGET_BEGIN("dotprod")
#else
QOPS_TARGET_BEGIN("arch=armv8.2-a+dotprod")
#endif
#include "kernels/elementwise/kernels.h"
#include "kernels/formats/casts.h"
#include "kernels/targets/matrix_kernels.h"

namespace qops {
// The extensions do not speed these up, so their targets share this copy.
extern constinit const AffineKernels kNeonAffineKernels = kAffineKernels;
extern constinit const CastKernels kNeonCastKernels = kCastKernels;
extern constinit const Isa kNeonIsa = make_isa("neon", kNeonDot, &kNeonAffineKernels, &kNeonCastKernels);
}  // namespace qops
QOPS_TARGET_END
#endif
