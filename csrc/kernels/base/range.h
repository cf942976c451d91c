// Half-open intervals of indices.
#pragma once

#include "kernels/base/common.h"

namespace qops {

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;
  Range operator&(const Range& other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// Part `index` of [0, size), divided evenly into `part_count` parts.
inline Range get_part(int64_t size, int64_t part_count, int64_t index) {
  const auto get_begin = [&](int64_t i) { return i * (size / part_count) + std::min(i, size % part_count); };
  return {get_begin(index), get_begin(index + 1)};
}

// Calls visit(chunk) for consecutive chunks of `range`. All but the last have `chunk_size` indices.
template <class Visit>
void for_each_chunk(Range range, int64_t chunk_size, Visit visit) {
  for (int64_t begin = range.begin; begin < range.end; begin += chunk_size)
    visit(Range{begin, std::min(begin + chunk_size, range.end)});
}

// The i in [0, count) for which first + i * step is in [0, size).
inline Range find_in_bounds(int64_t first, int64_t step, int64_t count, int64_t size) {
  if (first >= 0 && first + (count - 1) * step < size) return {0, count};
  const Range range{first < 0 ? divide_up(-first, step) : 0, std::min(count, divide_up(size - first, step))};
  return range.empty() ? Range{0, 0} : range;
}

}  // namespace qops
