#include "cpu/runtime.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/cpu/Utils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <sys/mman.h>

#include <atomic>

namespace qops {
namespace {

std::atomic<const Isa*> selected_isa = get_available_isas().back();

// Faulting in a large fresh result, 4 KiB at a time, can take ten times as long as computing it.
at::Tensor advise_huge_pages(at::TensorBase result) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (result.nbytes() >= 2 * kHugePage) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(result.const_data_ptr());
    const uintptr_t begin = round_up(address, kHugePage);
    const uintptr_t end = (address + result.nbytes()) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
  return result;
}

}  // namespace

const Isa& get_current_isa() { return *selected_isa.load(std::memory_order_relaxed); }

void set_isa(std::string_view name) {
  std::string choices;
  for (const Isa* isa : get_available_isas()) {
    if (isa->name == name) return selected_isa.store(isa);
    choices += c10::str(choices.empty() ? "" : ", ", isa->name);
  }
  TORCH_CHECK(false, "torch_qops: expected an instruction set that this CPU can run (", choices, "), got ",
              name);
}

DType to_kernel_dtype(at::ScalarType dtype) {
  constexpr at::ScalarType kInEnumOrder[] = {at::kChar,     at::kByte,  at::kShort,  at::kInt, at::kHalf,
                                             at::kBFloat16, at::kFloat, at::kDouble, at::kLong};
  return DType(std::ranges::find(kInEnumOrder, dtype) - kInEnumOrder);
}

int64_t compute_thread_count(int64_t work, int64_t min_work_per_thread) {
  if (work < 2 * min_work_per_thread || at::in_parallel_region()) return 1;
  return std::min<int64_t>(work / min_work_per_thread, at::get_num_threads());
}

void parallel_for(int64_t thread_count, int64_t count, c10::function_ref<void(int64_t, int64_t)> run_range) {
  thread_count = std::min(thread_count, count);
  if (thread_count <= 1) return run_range(0, count);
  at::parallel_for(0, thread_count, 1, [&](int64_t begin, int64_t end) {
    run_range(count * begin / thread_count, count * end / thread_count);
  });
}

at::Tensor allocate_result(const at::Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype,
                           at::MemoryFormat format) {
  if (like.is_meta()) return at::empty_symint(sizes, like.options().dtype(dtype), format);
  return advise_huge_pages(
      at::detail::empty_cpu(c10::asIntArrayRefUnchecked(sizes), dtype, /*pin_memory=*/false, format));
}

at::Tensor allocate_result_like(const at::Tensor& like, at::ScalarType dtype) {
  if (like.is_meta()) return at::empty_like(like, like.options().dtype(dtype));
  if (like.is_non_overlapping_and_dense()) {
    return advise_huge_pages(at::detail::empty_strided_cpu(like.sizes(), like.strides(), dtype));
  }
  return advise_huge_pages(at::detail::empty_strided_cpu(
      like.sizes(), at::infer_dense_strides(like.sizes(), like.strides()), dtype));
}

int64_t get_l2_cache_bytes() {
  // Virtual machines may report 0, and some CPUs a cache that several cores share.
  static const int64_t byte_count =
      std::clamp<int64_t>(at::cpu::get_cpu_capabilities().at("l2_cache_size").toInt(), 512 << 10, 2 << 20);
  return byte_count;
}

Scratch::Scratch(int64_t byte_count) {
  thread_local CpuBuffer kept;
  thread_local int64_t kept_bytes = 0;
  if (byte_count > kMaxKeptBytes) {
    oversized_.reset(c10::alloc_cpu(byte_count));
  } else if (byte_count > kept_bytes) {
    kept.reset(c10::alloc_cpu(byte_count));
    kept_bytes = byte_count;
  }
  data_ = static_cast<uint8_t*>(oversized_ ? oversized_.get() : kept.get());
}

}  // namespace qops
