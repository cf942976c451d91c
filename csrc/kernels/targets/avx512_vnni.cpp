#if defined(__x86_64__)
#include "kernels/targets/target.h"

QOPS_TARGET_BEGIN("avx2,fma,f16c,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define QOPS_VNNI
#include "kernels/simd/avx512.h"
// The algorithms are written against the simd header above.
#include "kernels/algorithms.h"

namespace qops {
constinit const Isa kAvx512Vnni{"avx512_vnni", &kAvx512Affine, &kAvx512Casts,
                                &kMatrixTable<Int8, Int16, Float32>};
}
QOPS_TARGET_END
#endif
