// Holds the operands of a block-scaled product in the form that the kernels read.
#pragma once

#include "cpu/block_checks.h"
#include "cpu/convolution.h"
#include "cpu/runtime.h"

namespace qops {

class BlockScaledOperands : public ConvolutionOperands {
 public:
  // `bias` may be undefined. The caller then sets the input.
  BlockScaledOperands(const BlockOperand& weights, const Tensor& bias, const Tensor& result,
                      int64_t channel_count)
      : ConvolutionOperands{}, bias_(make_padded_array<float>(bias.defined() ? channel_count : 1)) {
    weight = make_element_span(weights, weight_tensors_);
    weight_format = weights.format;
    if (bias.defined()) copy_bias(bias, channel_count);
    epilogue.kernel = get_current_isa().affine->add_bias;
    epilogue.tile.spec.in = DType::float32;
    epilogue.tile.operands[kFloatBias] = {.data = reinterpret_cast<uint8_t*>(bias_.data()),
                                          .varies = bias.defined()};
    epilogue.element_sizes[kFloatBias] = bias.defined() ? sizeof(float) : 0;
    set_result(epilogue, result, channel_count);
  }
  BlockScaledOperands(const BlockScaledOperands&) = delete;

  void set_input(const BlockOperand& operand) {
    input = make_element_span(operand, input_tensors_);
    input_format = operand.format;
  }

 private:
  static ElementSpan make_element_span(const BlockOperand& operand, Tensor (&tensors)[2]) {
    const BlockFormat& format = kFormats[operand.format];
    tensors[0] = make_contiguous_bytes(operand.data);
    tensors[1] = make_contiguous_bytes(operand.scale);
    return {.data = get_bytes(tensors[0]),
            .scale = get_bytes(tensors[1]),
            .size = operand.scale.numel() * format.block_size,
            .element_bits = format.storage_bits(),
            .scales_per_block = kBlock / format.block_size,
            .tensor_scale = operand.tensor_scale};
  }

  void copy_bias(const Tensor& bias, int64_t count) {
    const Tensor dense = bias.numel() == count ? bias.contiguous() : bias.expand(count).contiguous();
    const auto copy = [&]<class T>(T) {
      std::transform(dense.const_data_ptr<T>(), dense.const_data_ptr<T>() + count, bias_.data(),
                     [](float value) { return canonicalize_nan(value); });
    };
    if (bias.scalar_type() == at::kFloat) return copy(float{});
    bias.scalar_type() == at::kHalf ? copy(at::Half{}) : copy(at::BFloat16{});
  }

  Tensor input_tensors_[2];
  Tensor weight_tensors_[2];
  std::vector<float> bias_;
};

// Returns whether the result is complete without a kernel. Its channels are on `channel_dim`.
inline bool finish_if_trivial(const Tensor& result, int64_t channel_dim, const Tensor& input,
                              const Tensor& weight, const Tensor& bias) {
  if (result.is_meta() || result.numel() == 0) return true;
  if (input.numel() > 0 && weight.numel() > 0) return false;
  result.zero_();
  if (bias.defined()) result.transpose(channel_dim, -1).copy_(bias);
  return true;
}

}  // namespace qops
