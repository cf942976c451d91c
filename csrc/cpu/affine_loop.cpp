// Kernels want long contiguous rows. Where the tensors have them, a tile is some of those rows. Elsewhere a
// tile spans several short dimensions as one row, and operands that are not contiguous over it are staged.
#include "cpu/affine_loop.h"

#include <c10/util/SmallVector.h>

#include <bit>

#include "cpu/runtime.h"

namespace qops {
namespace {

// Starting a row costs about a step, and ending it wastes part of one. That dominates the time of a short
// row.
constexpr int64_t kMinUnstagedColumns = 32;
constexpr int64_t kMaxStagedColumns = 512;
constexpr int64_t kStagedElements = 2048;
constexpr int64_t kStageBytes = kStagedElements * sizeof(double) + kBufferPaddingBytes;
constexpr int64_t kMinReuseCount = 4;             // of a staged broadcast operand, to beat working row by row
constexpr int64_t kMaxStepElements = 64;          // of any instruction set
constexpr int64_t kMinBytesPerThread = 96 << 10;  // moving these takes about as long as waking a thread
constexpr int64_t kCachedBytes = 8 << 20;         // more than this is slow to visit out of order
constexpr int64_t kTilesPerThread = 16;           // so that the threads' loads differ little

struct Dim {
  int64_t size;
  std::array<int64_t, kSlots> strides;  // in bytes
};
using Dims = c10::SmallVector<Dim, 6>;

// In the order of the result's strides, innermost first, with neighbors merged where every operand allows.
Dims merge_dims(const LoopOperands& operands) {
  const c10::IntArrayRef sizes = operands[kOut].sizes;
  Dims dims;
  for (size_t from_end = 1; from_end <= sizes.size(); ++from_end) {
    Dim dim{sizes[sizes.size() - from_end], {}};
    if (dim.size == 1) continue;
    for (int slot = 0; slot < kSlots; ++slot) {
      const LoopOperand& operand = operands[slot];
      if (from_end > operand.sizes.size()) continue;
      const size_t index = operand.sizes.size() - from_end;
      if (operand.sizes[index] > 1) dim.strides[slot] = operand.strides[index] * operand.element_size;
    }
    dims.push_back(dim);
  }
  if (dims.empty())
    return {Dim{1, {operands[kOut].element_size, operands[kIn].element_size, operands[kOther].element_size}}};
  std::ranges::sort(dims, {}, [](const Dim& dim) { return dim.strides[kOut]; });
  size_t last = 0;
  for (size_t next = 1; next < dims.size(); ++next) {
    const auto is_mergeable = [&](int64_t inner, int64_t outer) { return inner * dims[last].size == outer; };
    if (std::ranges::equal(dims[last].strides, dims[next].strides, is_mergeable)) {
      dims[last].size *= dims[next].size;
    } else {
      dims[++last] = dims[next];
    }
  }
  dims.resize(last + 1);
  return dims;
}

// A tile is all of the dimensions under `split_dim_`, and `chunk_size_` indices of that one.
class Loop {
 public:
  Loop(const AffineSpec& spec, const LoopOperands& operands, TileFunction kernel)
      : spec_(spec), operands_(operands), kernel_(kernel), dims_(merge_dims(operands)) {
    int64_t elements = 1;
    for (const Dim& dim : dims_) elements *= dim.size;
    const int64_t bytes = elements * (operands[kIn].element_size + operands[kOut].element_size);
    thread_count = compute_thread_count(bytes, kMinBytesPerThread);

    is_unstaged_ = can_run_unstaged(bytes <= kCachedBytes);
    if (is_unstaged_) {
      // One dimension divides evenly, and kernels have a set-up cost per tile.
      const int64_t target_tile_count =
          thread_count == 1 || dims_.size() == 1 ? thread_count : thread_count * kTilesPerThread;
      split_into_tiles(round_up(divide_up(elements, target_tile_count), kMaxStepElements),
                       std::min<size_t>(1, dims_.size() - 1));
    } else {
      split_for_staging();
    }
    order_tiles();
  }

  void run_tiles(int64_t begin, int64_t end) const {
    const Scratch scratch(is_unstaged_ ? 0 : kSlots * kStageBytes);
    StagingBuffers buffers{scratch.get_data()};
    c10::SmallVector<int64_t, 6> position;
    std::array<int64_t, kSlots> offsets{};
    const auto advance = [&](size_t d, int64_t count) {
      position[d] += count;
      for (int slot = 0; slot < kSlots; ++slot) offsets[slot] += count * steps_[d].strides[slot];
    };
    position.resize(steps_.size());
    int64_t quotient = begin;
    for (size_t d = 0; quotient > 0; ++d) {
      advance(d, quotient % steps_[d].size);
      quotient /= steps_[d].size;
    }

    AffineTile tile{.spec = spec_, .rows = 1};
    std::array<bool, kSlots> staged;
    for (int slot = 0; slot < kSlots; ++slot) {
      staged[slot] = !is_unstaged_ && !is_kernel_readable(slot, split_dim_);
      tile.operands[slot] = {.stride = dims_[split_dim_].strides[slot],
                             .varies = staged[slot] || dims_[0].strides[slot] != 0};
    }
    for (int64_t index = begin;;) {
      for (int slot = 0; slot < kSlots; ++slot)
        tile.operands[slot].data = const_cast<uint8_t*>(operands_[slot].data) + offsets[slot];
      const int64_t count =
          std::min(chunk_size_, dims_[split_dim_].size - position[chunk_step_] * chunk_size_);
      const bool by_rows = is_unstaged_ && split_dim_ > 0;
      tile.rows = by_rows ? count : 1;
      tile.columns = by_rows ? inner_size_ : inner_size_ * count;
      if (is_unstaged_) {
        kernel_(tile);
      } else {
        run_staged(tile, count, staged, buffers);
      }
      if (++index == end) return;
      size_t d = 0;
      for (; position[d] + 1 == steps_[d].size; ++d) advance(d, -position[d]);
      advance(d, 1);
    }
  }

  int64_t thread_count;
  int64_t tile_count = 1;

 private:
  // What each buffer holds, so that a broadcast operand is staged only once.
  struct StagingBuffers {
    uint8_t* memory;
    std::array<const uint8_t*, kSlots> sources{};
    std::array<int64_t, kSlots> counts{};
  };

  // Rows of medium length are staged only if that is nearly free.
  bool can_run_unstaged(bool fits_cache) {
    if (!holds_for_all_slots([&](int slot) { return is_kernel_readable(slot, 0); })) return false;
    const int64_t row = dims_[0].size;
    if (dims_.size() == 1 || row >= kMaxStagedColumns) return true;
    split_for_staging();
    return row >= kMinUnstagedColumns &&
           !(is_staging_reused() && (fits_cache || is_staging_repeated_along(split_dim_)));
  }

  // Consecutive tiles should share what they stage.
  void order_tiles() {
    steps_.assign(dims_.begin() + split_dim_, dims_.end());
    steps_[0].size = divide_up(dims_[split_dim_].size, chunk_size_);
    for (int64_t& stride : steps_[0].strides) stride *= chunk_size_;
    if (!is_unstaged_ && !is_staging_repeated_along(split_dim_) && is_staging_reused()) {
      chunk_step_ = 1;
      std::swap(steps_[0], steps_[1]);
    }
    for (const Dim& step : steps_) tile_count *= step.size;
  }

  void split_for_staging() { split_into_tiles(kStagedElements, dims_.size() - 1); }

  // Makes tiles of about `limit` elements, from the dimensions up to `last`.
  void split_into_tiles(int64_t limit, size_t last) {
    split_dim_ = 0;
    inner_size_ = 1;
    while (split_dim_ < last && inner_size_ * dims_[split_dim_].size <= limit)
      inner_size_ *= dims_[split_dim_++].size;
    chunk_size_ = limit / inner_size_;
    // The fewest indices that make whole steps: a power of two.
    const int64_t step_multiple =
        std::max<int64_t>(1, kMaxStepElements >> std::countr_zero(uint64_t(inner_size_)));
    if (chunk_size_ > step_multiple && chunk_size_ < dims_[split_dim_].size) chunk_size_ &= -step_multiple;
  }

  // Whether the operand is contiguous up to dimension `last`, or constant there and of a kind that may be.
  bool is_kernel_readable(int slot, size_t last) const {
    const bool may_repeat = slot != kIn || spec_.in < DType::float16;
    int64_t expected = may_repeat && dims_[0].strides[slot] == 0 ? 0 : operands_[slot].element_size;
    for (size_t d = 0; d <= last; expected *= dims_[d++].size) {
      if (dims_[d].strides[slot] != expected) return false;
    }
    return true;
  }
  template <class Predicate>
  static bool holds_for_all_slots(Predicate predicate) {
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!predicate(slot)) return false;
    }
    return true;
  }

  bool is_staging_repeated_along(size_t dim) const {
    return holds_for_all_slots(
        [&](int slot) { return dims_[dim].strides[slot] == 0 || is_kernel_readable(slot, split_dim_); });
  }
  bool is_staging_reused() const {
    if (is_staging_repeated_along(split_dim_)) return dims_[split_dim_].size >= kMinReuseCount * chunk_size_;
    return split_dim_ + 1 < dims_.size() && dims_[split_dim_ + 1].size >= kMinReuseCount &&
           is_staging_repeated_along(split_dim_ + 1);
  }

  // Calls copy(strided, packed, plane) for each plane of the tile's two innermost dimensions.
  template <class Copy>
  void for_each_plane(int slot, uint8_t* strided, uint8_t*& packed, size_t dim, int64_t count,
                      Copy copy) const {
    const int64_t stride = dims_[dim].strides[slot];
    if (dim > 1) {
      for (int64_t i = 0; i < count; ++i)
        for_each_plane(slot, strided + i * stride, packed, dim - 1, dims_[dim - 1].size, copy);
      return;
    }
    const GatherParams plane{.to = packed,
                             .from = strided,
                             .element_size = int(operands_[slot].element_size),
                             .rows = dim ? count : 1,
                             .columns = dim ? dims_[0].size : count,
                             .row_stride = stride,
                             .column_stride = dims_[0].strides[slot]};
    copy(plane);
    packed += plane.rows * plane.columns * plane.element_size;
  }

  // The reverse of a gather.
  static void scatter(const GatherParams& plane) {
    const int64_t run_length = plane.column_stride == plane.element_size ? plane.columns : 1;
    const int64_t bytes = run_length * plane.element_size;
    const uint8_t* packed = plane.to;
    for (int64_t row = 0; row < plane.rows; ++row) {
      for (int64_t column = 0; column < plane.columns; column += run_length) {
        std::memcpy(const_cast<uint8_t*>(plane.from) + row * plane.row_stride + column * plane.column_stride,
                    packed, bytes);
        packed += bytes;
      }
    }
  }

  void run_staged(AffineTile& tile, int64_t count, const std::array<bool, kSlots>& staged,
                  StagingBuffers& buffers) const {
    uint8_t* const result = tile.operands[kOut].data;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!staged[slot]) continue;
      uint8_t* stage = buffers.memory + slot * kStageBytes;
      uint8_t* const source = std::exchange(tile.operands[slot].data, stage);
      if (slot == kOut || (buffers.sources[slot] == source && buffers.counts[slot] >= count)) continue;
      for_each_plane(slot, source, stage, split_dim_, count, get_current_isa().affine->gather);
      buffers.sources[slot] = source;
      buffers.counts[slot] = count;
    }
    kernel_(tile);
    if (uint8_t* stage = tile.operands[kOut].data; stage != result)
      for_each_plane(kOut, result, stage, split_dim_, count, scatter);
  }

  const AffineSpec& spec_;
  const LoopOperands& operands_;
  TileFunction kernel_;
  Dims dims_;
  Dims steps_;  // from one tile to the next, in the order of visiting
  bool is_unstaged_;
  size_t split_dim_;
  size_t chunk_step_ = 0;
  int64_t inner_size_;
  int64_t chunk_size_;
};

}  // namespace

void run_affine_kernel(TileFunction kernel, const AffineSpec& spec, const LoopOperands& operands,
                       FloatMode::Mode mode) {
  const Loop loop(spec, operands, kernel);
  parallel_for(loop.thread_count, loop.tile_count, [&](int64_t begin, int64_t end) {
    const FloatMode float_mode(mode);
    loop.run_tiles(begin, end);
  });
}

}  // namespace qops
