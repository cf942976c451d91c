#if defined(__x86_64__)
#define QOPS_AVX512
#include "kernels/targets/target.h"

QOPS_TARGET_BEGIN("avx2,fma,f16c,bmi2,avx512f,avx512bw,avx512dq,avx512vl")
#include "kernels/elementwise/kernels.h"
#include "kernels/formats/casts.h"
#include "kernels/targets/matrix_kernels.h"

namespace qops {
// The extensions do not speed these up, so their targets share this copy.
extern constinit const AffineKernels kAvx512AffineKernels = kAffineKernels;
extern constinit const CastKernels kAvx512CastKernels = kCastKernels;
extern constinit const Isa kAvx512Isa =
    make_isa("avx512", kAvx2 | kAvx512, &kAvx512AffineKernels, &kAvx512CastKernels);
}  // namespace qops
QOPS_TARGET_END
#endif
