// Sets the thread's rounding and denormal mode for a scope, so that results never depend on the caller's.
// The compiler orders only memory accesses around it, so arithmetic in the scope must start from a load.
#pragma once

#include <cstdint>

namespace qops {

class FloatMode {
 public:
#if defined(__x86_64__)
  enum Mode : uint32_t { ieee = 0, round_down = 0x2000, flush_denormals = 0x8040 };  // MXCSR bits
#elif defined(__aarch64__)
  enum Mode : uint32_t { ieee = 0, round_down = 0x800000, flush_denormals = 0x1000000 };  // FPCR bits
#else
#error "torch_qops supports x86-64 and AArch64"
#endif

  explicit FloatMode(Mode mode) : saved_(read_register()) {
    const uint64_t new_mode = (saved_ & ~kModeBits) | mode;
    changed_ = new_mode != saved_;
    if (changed_) write_register(new_mode);
  }
  ~FloatMode() {
    if (changed_) write_register(saved_);
  }
  Mode get_saved_mode() const { return Mode(saved_ & kModeBits); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kModeBits = 0x6000 | flush_denormals;
  static uint64_t read_register() { return __builtin_ia32_stmxcsr(); }
  static void write_register(uint32_t state) { asm volatile("ldmxcsr %0" : : "m"(state) : "memory"); }
#else
  static constexpr uint64_t kModeBits = 0x4c00003 | flush_denormals;  // AHP, RMode, AH and FIZ
  static uint64_t read_register() {
    uint64_t state;
    asm volatile("mrs %0, fpcr" : "=r"(state));
    return state;
  }
  static void write_register(uint64_t state) { asm volatile("msr fpcr, %0" : : "r"(state) : "memory"); }
#endif

  uint64_t saved_;
  bool changed_;
};

}  // namespace qops
