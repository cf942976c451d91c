// The list of this directory's translation units.
#include "kernels/targets/isa.h"

namespace qops {

extern const Isa kScalarIsa;
extern const Isa kAvx2Isa;
extern const Isa kAvxVnniIsa;
extern const Isa kAvx512Isa;
extern const Isa kAvx512VnniIsa;
extern const Isa kAvx512VnniBf16Isa;
extern const Isa kNeonIsa;
extern const Isa kNeonBf16Isa;

std::span<const Isa* const> get_all_isas() {
#if defined(__x86_64__)
  static constexpr const Isa* kIsas[] = {&kScalarIsa, &kAvx2Isa,       &kAvxVnniIsa,
                                         &kAvx512Isa, &kAvx512VnniIsa, &kAvx512VnniBf16Isa};
#else
  static constexpr const Isa* kIsas[] = {&kScalarIsa, &kNeonIsa, &kNeonBf16Isa};
#endif
  return kIsas;
}

std::vector<const Isa*> get_available_isas() {
  const CpuFeatures features = detect_cpu_features();
  std::vector<const Isa*> isas;
  for (const Isa* isa : get_all_isas()) {
    if ((isa->required_features & features) == isa->required_features) isas.push_back(isa);
  }
  return isas;
}

}  // namespace qops
