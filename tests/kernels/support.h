// What the kernel tests share: seeded randomness, buffers that end at their last byte, and reporting.
#pragma once

#include <doctest/doctest.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "kernels/base/float_mode.h"
#include "kernels/targets/isa.h"

namespace qops::test {

inline std::mt19937_64 generator;

inline int64_t random_between(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }
inline bool one_in(int n) { return random_between(1, n) == 1; }
template <class T>
T random_choice(std::initializer_list<T> choices) {
  return choices.begin()[random_between(0, choices.size() - 1)];
}

inline double make_random_tensor_scale() {
  return one_in(20) ? 0
                    : random_between(1000, 1999) / 1000.0 *
                          power_of_two(random_choice({-120, -60, -9, -9, 0, 40, 115}));
}

// Unlike an assertion, it costs nothing while it holds, which matters for a check on each element.
inline void expect(bool condition, const char* expectation) {
  if (!condition) FAIL("expected ", std::string(expectation));
}

inline const Isa& get_portable_isa() { return *get_all_isas()[0]; }

// Those that the CPU can run or, under SIMDe, those that are emulated.
std::vector<const Isa*> get_tested_isas();

// Runs test(isa) with each seed on each instruction set.
inline void for_each_seed(int seed_count, auto test) {
  for (const Isa* isa : get_tested_isas()) {
    for (int seed = 0; seed < seed_count; ++seed) {
      INFO(std::string(isa->name), ", seed ", seed);
      generator.seed(seed);
      test(*isa);
    }
  }
}

// Random bytes, followed by a page that faults. Unlike AddressSanitizer, that also catches masked vector
// accesses, and works under emulation.
class Buffer {
 public:
  explicit Buffer(int64_t size) : size(size), page_(getpagesize()), mapped_(round_up(size, page_) + page_) {
    base_ = static_cast<uint8_t*>(
        mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    expect(base_ != MAP_FAILED && mprotect(base_ + mapped_ - page_, page_, PROT_NONE) == 0, "a guard page");
    data = base_ + mapped_ - page_ - size;
    for (int64_t i = 0; i < size; i += 8) {
      const uint64_t bits = generator();
      std::memcpy(data + i, &bits, std::min<int64_t>(8, size - i));
    }
    ASAN_POISON_MEMORY_REGION(base_, data - base_);
  }
  Buffer(const Buffer& other) : Buffer(other.size) { std::memcpy(data, other.data, size); }
  ~Buffer() {
    ASAN_UNPOISON_MEMORY_REGION(base_, data - base_);
    munmap(base_, mapped_);
  }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
  template <class T>
  void fill(auto value) {
    std::generate_n(as<T>(), size / sizeof(T), value);
  }
  bool operator==(const Buffer& other) const { return std::memcmp(data, other.data, size) == 0; }

  uint8_t* data;
  const int64_t size;

 private:
  int64_t page_;
  int64_t mapped_;
  uint8_t* base_;
};

}  // namespace qops::test
