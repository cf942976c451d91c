#include "kernels/base/cpu_features.h"

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace qops {
namespace {

bool has_bits(unsigned long bits, unsigned long required) { return (bits & required) == required; }

}  // namespace

#if defined(__x86_64__)

// __builtin_cpu_supports would miss some vendors' CPUs in gcc 12, and does not know F16C in clang 14.
CpuFeatures detect_cpu_features() {
  struct Registers {
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
  };
  const auto read_leaf = [](unsigned leaf, unsigned subleaf) {
    Registers registers;
    __get_cpuid_count(leaf, subleaf, &registers.eax, &registers.ebx, &registers.ecx, &registers.edx);
    return registers;
  };
  const Registers leaf1 = read_leaf(1, 0);
  const Registers leaf7 = read_leaf(7, 0);
  const Registers leaf7_1 = leaf7.eax > 0 ? read_leaf(7, 1) : Registers{};
  unsigned xcr0 = 0;  // the register state that the operating system saves
  if (leaf1.ecx & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(xcr0) : "c"(0) : "edx");
  constexpr unsigned kAvxState = 0x06;
  constexpr unsigned kAvx512State = 0xe6;

  const bool has_avx2 = has_bits(xcr0, kAvxState) && has_bits(leaf1.ecx, bit_AVX | bit_FMA | bit_F16C) &&
                        has_bits(leaf7.ebx, bit_AVX2);
  const bool has_avx512 =
      has_bits(xcr0, kAvx512State) &&
      has_bits(leaf7.ebx, bit_BMI2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  return has_avx2 * kAvx2 | has_avx512 * kAvx512 | has_bits(leaf7_1.eax, bit_AVXVNNI) * kAvxVnni |
         has_bits(leaf7.ecx, bit_AVX512VNNI) * kAvx512Vnni |
         has_bits(leaf7_1.eax, bit_AVX512BF16) * kAvx512Bf16 |
         has_bits(leaf7.ecx, bit_AVX512VBMI) * kAvx512Vbmi;
}

#else

CpuFeatures detect_cpu_features() {
  return has_bits(getauxval(AT_HWCAP), HWCAP_ASIMDDP) * kNeonDot |
         has_bits(getauxval(AT_HWCAP2), HWCAP2_BF16) * kNeonBf16;
}

#endif

}  // namespace qops
