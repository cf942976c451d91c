// The peak rate of each multiply-accumulate instruction: independent chains, operands in registers.
// Each function runs `steps` steps and returns how many multiply-accumulates that was.
// The instructions are assembly so that the compiler can neither remove nor replace them.

namespace {

using Vector = float __attribute__((vector_size(VECTOR_BYTES)));

// Enough chains to hide the latency, leaving two registers for the operand and the product.
constexpr int kChains = VECTOR_BYTES == 64 ? 24 : 14;

template <class Step>
long run_steps(long steps, int element_bytes, Step step) {
  Vector sums[kChains] = {};
  const Vector operand = {};
  for (long i = 0; i < steps; ++i) {
#pragma GCC unroll 24
    for (int chain = 0; chain < kChains; ++chain) step(sums[chain], operand);
  }
  return steps * kChains * (VECTOR_BYTES / element_bytes);
}

}  // namespace

#if defined(__aarch64__)
#define VECTOR_REGISTER "w"
#else
#define VECTOR_REGISTER "v"
#endif

// In `instructions`, %0 is the sum, %1 a scratch register and %2 the operand.
#define PROBE(name, element_bytes, instructions)                             \
  extern "C" long name(long steps) {                                         \
    return run_steps(steps, element_bytes, [](Vector& sum, Vector operand) { \
      Vector scratch;                                                        \
      asm volatile(instructions                                              \
                   : "+" VECTOR_REGISTER(sum), "=&" VECTOR_REGISTER(scratch) \
                   : VECTOR_REGISTER(operand));                              \
    });                                                                      \
  }

#if defined(__aarch64__)
PROBE(fmla, 4, "fmla %0.4s, %2.4s, %2.4s")
PROBE(sdot, 1, "sdot %0.4s, %2.16b, %2.16b")
#elif VECTOR_BYTES == 16
PROBE(mulps, 4, "movaps %2, %1; mulps %2, %1; addps %1, %0")
#else
PROBE(vpmaddwd, 2, "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0")
PROBE(vpmaddubsw, 1, "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0")
#if VECTOR_BYTES == 64
PROBE(vdpbf16ps, 2, "vdpbf16ps %2, %2, %0")
PROBE(vpdpbusd, 1, "vpdpbusd %2, %2, %0")
#elif defined(__AVXVNNI__)
PROBE(vpdpbusd, 1, "%{vex%} vpdpbusd %2, %2, %0")
#endif
#endif
