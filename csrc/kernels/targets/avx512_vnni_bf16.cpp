#if defined(__x86_64__)
#define QOPS_AVX512
#define QOPS_INT8_DOT
#define QOPS_BFLOAT16_DOT
#define QOPS_VBMI
#include "kernels/targets/target.h"

QOPS_TARGET_BEGIN("avx2,fma,f16c,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,avx512vbmi")
#include "kernels/targets/matrix_kernels.h"

namespace qops {
extern const AffineKernels kAvx512AffineKernels;
extern const CastKernels kAvx512CastKernels;
extern constinit const Isa kAvx512VnniBf16Isa =
    make_isa("avx512_vnni_bf16", kAvx2 | kAvx512 | kAvx512Vnni | kAvx512Bf16 | kAvx512Vbmi,
             &kAvx512AffineKernels, &kAvx512CastKernels);
}  // namespace qops
QOPS_TARGET_END
#endif
