// Reads pixels of the input as rows of a matrix, and casts them if the input is float.
#pragma once

#include "kernels/convolution/algorithms.h"

namespace qops {

// `count` pixels, `step` apart.
struct PixelRun {
  int64_t image;
  int64_t first;  // from the start of `image`
  int64_t count;
  int64_t step = 1;
};

class InputReader {
 public:
  // The most elements that get_rows casts at a time: they stay in the L1 cache.
  static constexpr int64_t kCastElements = 4096;

  InputReader(const Plan& plan, const ConvolutionOperands& operands, ScratchAllocator& allocator);

  // The rows of a float input are valid until the next call.
  Rows get_rows(int64_t group, const PixelRun& pixels, Range depth) const;
  // Calls plan.kernel->pack_lhs.
  void pack_rows(int64_t group, const PixelRun& pixels, Range depth, uint8_t* packed, PackState& state) const;

 private:
  const Plan& plan_;
  const ConvolutionOperands& operands_;
  float* floats_ = nullptr;
  uint8_t* codes_ = nullptr;
  uint8_t* scales_ = nullptr;
};

// Whether SplitInt16Dot is faster than float32, judged from a sample of blocks at fixed indices.
bool has_few_residuals(const Plan& plan, const ConvolutionOperands& operands);

}  // namespace qops
