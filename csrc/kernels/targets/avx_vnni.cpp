#if defined(__x86_64__)
#define QOPS_AVX2
#define QOPS_INT8_DOT
#include "kernels/targets/target.h"

QOPS_TARGET_BEGIN("avx2,fma,f16c,avxvnni")
#include "kernels/targets/matrix_kernels.h"

namespace qops {
extern const AffineKernels kAvx2AffineKernels;
extern const CastKernels kAvx2CastKernels;
extern constinit const Isa kAvxVnniIsa =
    make_isa("avx_vnni", kAvx2 | kAvxVnni, &kAvx2AffineKernels, &kAvx2CastKernels);
}  // namespace qops
QOPS_TARGET_END
#endif
