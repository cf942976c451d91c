// What kernels get from the process: an instruction set, threads and memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/FunctionRef.h>

#include "kernels/targets/isa.h"

namespace qops {

const Isa& get_current_isa();
void set_isa(std::string_view name);

DType to_kernel_dtype(at::ScalarType dtype);

// `min_work_per_thread` is the least that amortizes waking a thread.
int64_t compute_thread_count(int64_t work, int64_t min_work_per_thread);
// Calls run_range(begin, end) for even parts of [0, count), on torch's thread pool.
void parallel_for(int64_t thread_count, int64_t count, c10::function_ref<void(int64_t, int64_t)> run_range);

// Results on the device of `like`: in `format`, or laid out as empty_like does.
at::Tensor allocate_result(const at::Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype,
                           at::MemoryFormat format = at::MemoryFormat::Contiguous);
at::Tensor allocate_result_like(const at::Tensor& like, at::ScalarType dtype);

int64_t get_l2_cache_bytes();

struct CpuDeleter {
  void operator()(void* data) const { c10::free_cpu(data); }
};
using CpuBuffer = std::unique_ptr<void, CpuDeleter>;

// Scratch memory, aligned to a cache line. A thread may have one at a time.
class Scratch {
 public:
  // Each thread keeps up to this much for its next call.
  static constexpr int64_t kMaxKeptBytes = 8 << 20;

  explicit Scratch(int64_t byte_count);
  uint8_t* get_data() const { return data_; }

 private:
  CpuBuffer oversized_;
  uint8_t* data_;
};

// For kernels, which take bytes. Reading through it never copies a copy-on-write tensor.
inline const uint8_t* get_bytes(const at::Tensor& tensor) {
  return static_cast<const uint8_t*>(tensor.const_data_ptr());
}
inline uint8_t* get_mutable_bytes(const at::Tensor& tensor) {
  return static_cast<uint8_t*>(tensor.mutable_data_ptr());
}

}  // namespace qops
