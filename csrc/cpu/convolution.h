// What all convolutions and matrix products share: the checks of their geometry, and running a plan.
#pragma once

#include "cpu/call.h"
#include "kernels/convolution/convolution.h"

namespace qops {

// With pads, strides, dilations, sizes and groups up to this, no index can overflow.
inline constexpr int64_t kMaxGeometryValue = INT32_MAX;

// The arguments `pad`, `stride`, `dilation` and `groups`, for one or two spatial axes.
class ConvolutionGeometry {
 public:
  ConvolutionGeometry(const Call& call, int64_t axis_count);

  // Checks that the groups divide the channels of an NHWC input and the filters of its weight.
  void check_groups(const SymInt& input_channels, const SymInt& filters, const SymInt& weight_channels) const;
  SymInt check_output_size(const Argument& weight, int64_t axis, const SymInt& input,
                           const SymInt& kernel) const;
  // For an NHWC input and an [outputs, height, width, channels] weight.
  c10::SymDimVector check_result_sizes(SymIntArrayRef input, SymIntArrayRef weight) const;

  // Each argument has the spatial sizes. A single axis becomes x.
  ConvolutionShape make_shape(int64_t images, c10::IntArrayRef input, c10::IntArrayRef kernel,
                              c10::IntArrayRef output, int64_t depth, int64_t filters) const;
  int64_t get_groups() const { return groups_; }

 private:
  const Call& call_;
  int64_t groups_;
  c10::SmallVector<int64_t, 4> pad_;
  c10::SmallVector<int64_t, 4> stride_;
  c10::SmallVector<int64_t, 4> dilation_;
};

inline ConvolutionShape make_matmul_shape(int64_t rows, int64_t depth, int64_t channels) {
  return {.x = {.input = rows, .output = rows}, .depth = depth, .channels = channels};
}

// Undefined if there is none. `source` says where output_count comes from.
Tensor check_bias(const Call& call, DTypes dtypes, const SymInt& output_count, const char* source);
void check_result_size(const Argument& error_argument, SymIntArrayRef sizes);

// An array of parameters for the epilogue, with the padding that it needs.
template <class T>
std::vector<T> make_padded_array(int64_t count) {
  return std::vector<T>(count + kBufferPaddingBytes / sizeof(T));
}

// For a bias. The epilogue's conversion to bfloat16 needs NaN without a payload.
inline float canonicalize_nan(float value) { return value == value ? value : NAN; }

// Sets the epilogue's result, which is dense and has `channel_count` channels.
void set_result(Epilogue& epilogue, const Tensor& result, int64_t channel_count);

// Where one of a batch of equal products has its operands, in elements.
struct BatchOffsets {
  int64_t input = 0;
  int64_t weight = 0;
};

// Runs on torch's threads. The results of a batch are consecutive.
void run_convolution(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                     int64_t batch_size = 1, c10::function_ref<BatchOffsets(int64_t)> get_offsets = nullptr);

}  // namespace qops
