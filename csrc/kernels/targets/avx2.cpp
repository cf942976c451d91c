#if defined(__x86_64__)
#define QOPS_AVX2
#include "kernels/targets/target.h"

QOPS_TARGET_BEGIN("avx2,fma,f16c")
#include "kernels/elementwise/kernels.h"
#include "kernels/formats/casts.h"
#include "kernels/targets/matrix_kernels.h"

namespace qops {
// The extensions do not speed these up, so their targets share this copy.
extern constinit const AffineKernels kAvx2AffineKernels = kAffineKernels;
extern constinit const CastKernels kAvx2CastKernels = kCastKernels;
extern constinit const Isa kAvx2Isa = make_isa("avx2", kAvx2, &kAvx2AffineKernels, &kAvx2CastKernels);
}  // namespace qops
QOPS_TARGET_END
#endif
