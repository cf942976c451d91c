// The operators that MX layers call. They cast a float input, and return its dtype and layout.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/constant_pad_nd.h>

#include "cpu/block_operands.h"
#include "cpu/casts.h"

namespace qops {
namespace {

// The arguments that the linear layer and the convolution have in common.
struct LayerArguments {
  const Tensor& input;
  Format input_format;
  ScaleRule rule;
  BlockOperand weight;
  int64_t input_channels;  // per group, without padding
  Tensor bias;

  LayerArguments(const Call& call, int64_t weight_rank)
      : input(call.first().check_tensor(kCastDtypes)),
        input_format(check_format(call["activations"], kMxFormatCount)),
        rule(ScaleRule(call["scale_rule"].check_choice(kScaleRuleNames))),
        weight(check_operand(call["weight_data"], call["weight_scale"], check_format(call["weights"]),
                             weight_rank,
                             /*allow_higher=*/false, "weight_tensor_scale")),
        input_channels(call["channels"].check_integer(0, kMaxGeometryValue)),
        bias(check_bias(call, kCastDtypes, weight.data.sym_size(0), "weight's outputs")) {
    call["channels"].expect(weight.channels.sym_eq(round_up(input_channels, kBlock)),
                            "round up to weight_data's ", weight.channels, " channels, got ", input_channels);
    const Argument float_weight = call["float_weight"];
    if (!float_weight.has_value()) return;
    float_weight.check_tensor(kCastDtypes);
    c10::SymDimVector sizes(weight.data.sym_sizes().slice(0, weight_rank - 1));
    sizes.insert(sizes.begin() + 1, input_channels);
    float_weight.expect(float_weight.has_sizes(sizes), "have shape ", SymIntArrayRef(sizes), ", got ",
                        float_weight.value.toTensor().sym_sizes());
  }

  // `x` is the input, dense in shape.input_layout.
  void run_product(const ConvolutionShape& shape, const Tensor& x, const Tensor& result) const {
    BlockScaledOperands operands(weight, bias, result, weight.data.size(0));
    operands.input_format = input_format;
    operands.float_input = {.values = get_bytes(x),
                            .dtype = to_kernel_dtype(x.scalar_type()),
                            .depth = input_channels,
                            .rule = rule};
    run_convolution(shape, operands);
  }
  int64_t get_padded_depth() const { return round_up(input_channels, kBlock); }
};

Tensor mx_linear(const Call& call) {
  const LayerArguments layer(call, 2);
  const Tensor& input = layer.input;
  check_rank(call.first(), 1, /*allow_higher=*/true);
  call.first().expect(input.sym_size(-1).sym_eq(layer.input_channels), "have ", layer.input_channels,
                      " features (from weight), got shape ", input.sym_sizes());
  c10::SymDimVector sizes(input.sym_sizes());
  sizes.back() = layer.weight.data.sym_size(0);
  check_result_size(call.first(), sizes);
  Tensor result = allocate_result(input, sizes, input.scalar_type());
  if (finish_if_trivial(result, -1, input, layer.weight.data, layer.bias)) return result;

  const int64_t rows = result.numel() / result.size(-1);
  ConvolutionShape shape = make_matmul_shape(rows, layer.get_padded_depth(), result.size(-1));
  // Transposed matrices are NCHW images.
  const bool is_transposed = !input.is_contiguous() && input.dim() > 1 && input.mT().is_contiguous();
  if (is_transposed) {
    shape.images = rows / input.size(-2);
    shape.x = {.input = input.size(-2), .output = input.size(-2)};
    shape.input_layout = Layout::nchw;
  }
  layer.run_product(shape, is_transposed ? input : input.contiguous(), result);
  return result;
}

// Whether a tensor is contiguous once its channels are moved to the last dimension.
bool has_nhwc_layout(const Tensor& tensor, int64_t channel_dim) {
  int64_t expected_stride = tensor.size(channel_dim);
  if (expected_stride > 1 && tensor.stride(channel_dim) != 1) return false;
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    if (dim == channel_dim) continue;
    if (tensor.size(dim) > 1 && tensor.stride(dim) != expected_stride) return false;
    expected_stride *= tensor.size(dim);
  }
  return true;
}

// A convolution over one or two axes.
Tensor mx_conv(const Call& call) {
  const Argument weight_argument = call["weight_data"];
  const int64_t rank = weight_argument.value.toTensor().dim();
  weight_argument.expect(rank == 3 || rank == 4, "have 3 or 4 dimensions, got ", rank);
  const int64_t axis_count = rank - 2;
  const LayerArguments layer(call, rank);
  const Tensor& input = layer.input;
  call.first().expect(input.dim() == rank || input.dim() == rank - 1, "have ", rank - 1, " or ", rank,
                      " dimensions, got ", input.dim());
  const int64_t channel_dim = input.dim() - axis_count - 1;
  const SymIntArrayRef kernel = layer.weight.data.sym_sizes();
  const ConvolutionGeometry geometry(call, axis_count);
  const int64_t groups = geometry.get_groups();
  call["groups"].expect((kernel[0] % groups).sym_eq(0), "divide weight's ", kernel[0], " filters, got ",
                        groups);
  call.first().expect(input.sym_size(channel_dim).sym_eq(layer.input_channels * groups), "have ",
                      layer.input_channels * groups, " channels (from weight), got ",
                      input.sym_size(channel_dim));
  c10::SymDimVector sizes(input.sym_sizes());
  sizes[channel_dim] = kernel[0];
  for (int64_t axis = 0; axis < axis_count; ++axis) {
    SymInt& size = sizes[channel_dim + 1 + axis];
    size = geometry.check_output_size(weight_argument, axis, size, kernel[1 + axis]);
  }
  check_result_size(call["pad"], sizes);
  const bool is_channels_last =
      input.dim() == 4 && (call["channels_last"].value.toBool() ||
                           input.suggest_memory_format() == at::MemoryFormat::ChannelsLast);
  Tensor result =
      allocate_result(input, sizes, input.scalar_type(),
                      is_channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous);
  if (finish_if_trivial(result, channel_dim, input, layer.weight.data, layer.bias)) return result;

  const bool has_inner_channels = input.stride(channel_dim) == 1;
  const Tensor x = has_nhwc_layout(input, channel_dim) ? input
                   : has_inner_channels ? input.movedim(channel_dim, -1).contiguous().movedim(-1, channel_dim)
                                        : input.contiguous();
  ConvolutionShape shape = geometry.make_shape(channel_dim ? x.size(0) : 1, x.sizes().slice(channel_dim + 1),
                                               layer.weight.data.sizes().slice(1, axis_count),
                                               result.sizes().slice(channel_dim + 1),
                                               layer.get_padded_depth(), result.size(channel_dim));
  shape.input_layout = has_nhwc_layout(x, channel_dim) ? Layout::nhwc : Layout::nchw;
  shape.output_layout = has_nhwc_layout(result, channel_dim) ? Layout::nhwc : Layout::nchw;
  layer.run_product(shape, x, result);
  return result;
}

Tensor mx_fake_quantize(const Call& call) {
  // Results that are views of temporaries must not count as views, or autograd would restrict updating them.
  const at::AutoDispatchBelowADInplaceOrView guard;
  const Tensor& x = call.first().check_tensor(kCastDtypes);
  const CastOptions options = check_cast_options(call);
  const int64_t rank = std::max<int64_t>(x.dim(), 1);
  const int64_t axis = (call["axis"].check_integer(-rank, rank - 1) + rank) % rank;
  if (x.is_meta() || x.numel() == 0) return allocate_result_like(x, x.scalar_type());

  const auto move_axis_last = [&](const Tensor& tensor) {
    return tensor.dim() == 0 ? tensor.unsqueeze(0) : axis == rank - 1 ? tensor : tensor.movedim(axis, -1);
  };
  const Tensor rows = move_axis_last(x);
  const int64_t padding = round_up(rows.size(-1), kBlock) - rows.size(-1);
  const auto [data, scale] = encode_tensor(padding ? at::constant_pad_nd(rows, {0, padding}) : rows, options);
  const Tensor rounded = decode_tensor({.data = data,
                                        .scale = scale,
                                        .format = options.format,
                                        .channels = rows.size(-1) + padding,
                                        .tensor_scale = options.tensor_scale},
                                       x.scalar_type());
  if (axis == rank - 1 && rounded.sizes() == x.sizes() && rounded.strides() == x.strides()) return rounded;
  Tensor result = allocate_result_like(x, x.scalar_type());
  move_axis_last(result).copy_(rounded.narrow(-1, 0, rows.size(-1)));
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_qops, library) {
  const std::string arguments =
      "Tensor input, Tensor weight_data, Tensor weight_scale, Tensor? bias, Tensor? float_weight, "
      "int channels, str weights, str activations, str scale_rule";
  define(library, "mx_linear(" + arguments + ", Tensor? weight_tensor_scale=None) -> Tensor",
         boxed<mx_linear>, Results::layer);
  define(library,
         "mx_conv(" + arguments +
             ", int[] pad, int[] stride, int[] dilation, int groups, bool channels_last, Tensor? "
             "weight_tensor_scale=None) -> Tensor",
         boxed<mx_conv>, Results::layer);
  define(
      library,
      "mx_fake_quantize(Tensor x, str format, int axis, str scale_rule, Tensor? tensor_scale=None) -> Tensor",
      boxed<mx_fake_quantize>, Results::straight_through);
}

}  // namespace qops
