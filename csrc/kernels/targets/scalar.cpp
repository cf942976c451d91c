#include "kernels/targets/target.h"

#include "kernels/elementwise/kernels.h"
#include "kernels/formats/casts.h"
#include "kernels/targets/matrix_kernels.h"

namespace qops {
extern constinit const Isa kScalarIsa = make_isa("scalar", 0, &kAffineKernels, &kCastKernels);
}  // namespace qops
