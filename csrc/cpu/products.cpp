// The convolution and the matrix product of block-scaled operands.
#include "cpu/block_operands.h"

namespace qops {
namespace {

void check_tosa_rules(const Call& call, Format format, Format weight_format, int64_t groups) {
  const std::string_view name = kFormats[format].name;
  call["format"].expect(!kFormats[format].is_integer(), "be a float format when strict, got ", name);
  call["weight_format"].expect(weight_format == format, "be ", name, " (as format is) when strict, got ",
                               kFormats[weight_format].name);
  call["groups"].expect(groups == 1, "be 1 when strict, got ", groups);
  call["bias"].expect(call["bias"].has_value(), "be given when strict, got None");
}

Tensor conv2d_block_scaled(const Call& call) {
  const Format format = check_format(call["format"], kMxFormatCount);
  const Format weight_format =
      call["weight_format"].has_value() ? check_format(call["weight_format"]) : format;
  check_block_size(call, format);
  const BlockOperand input =
      check_operand(call.first(), call["input_scale"], format, 4, /*allow_higher=*/false);
  const BlockOperand weight = check_operand(call["weight"], call["weight_scale"], weight_format, 4,
                                            /*allow_higher=*/false, "weight_tensor_scale");
  const ConvolutionGeometry geometry(call, /*axis_count=*/2);
  const SymInt filters = weight.data.sym_size(0);
  geometry.check_groups(input.channels, filters, weight.channels);
  check_block_multiple(call["weight"], weight.channels, format);
  const Tensor bias = check_bias(call, at::kFloat, filters, "weight's filters");
  if (call["strict"].value.toBool()) check_tosa_rules(call, format, weight_format, geometry.get_groups());
  Tensor result = allocate_result(
      input.data, geometry.check_result_sizes(input.data.sym_sizes(), weight.data.sym_sizes()), at::kFloat);
  if (finish_if_trivial(result, -1, input.data, weight.data, bias)) return result;

  BlockScaledOperands operands(weight, bias, result, result.size(3));
  operands.set_input(input);
  run_convolution(
      geometry.make_shape(result.size(0), input.data.sizes().slice(1, 2), weight.data.sizes().slice(1, 2),
                          result.sizes().slice(1, 2), weight.channels.expect_int(), result.size(3)),
      operands);
  return result;
}

// The first element of the matrix that `scale` belongs to, for one item of the result's batch.
int64_t get_matrix_offset(const Tensor& scale, int64_t depth, const Tensor& result, int64_t item) {
  int64_t offset = 0;
  int64_t stride = scale.size(-2) * depth;
  for (int64_t dim = -3; dim >= -scale.dim(); --dim) {
    if (scale.size(dim) > 1) offset += item % result.size(dim) * stride;
    item /= result.size(dim);
    stride *= scale.size(dim);
  }
  return offset;
}

// An expanded matrix is stored once, and must not be copied once per item.
Tensor narrow_expanded_dims(Tensor tensor, const Tensor& other) {
  for (int64_t dim = 0; dim < tensor.dim() - 2; ++dim) {
    if (tensor.stride(dim) == 0 && other.stride(dim) == 0) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

Tensor matmul_t_block_scaled(const Call& call) {
  const Format format = check_format(call["format"], kMxFormatCount);
  const Format b_format = call["b_format"].has_value() ? check_format(call["b_format"]) : format;
  check_block_size(call, format);
  const BlockOperand a = check_operand(call.first(), call["a_scale"], format, 2, /*allow_higher=*/true);
  const BlockOperand b =
      check_operand(call["b"], call["b_scale"], b_format, 2, /*allow_higher=*/true, "b_tensor_scale");
  call["b"].expect(b.channels.sym_eq(a.channels), "have ", a.channels, " channels (as a has), got ",
                   b.channels);
  const auto get_batch_sizes = [](const Tensor& matrices) {
    return matrices.sym_sizes().slice(0, matrices.dim() - 2);
  };
  c10::SymDimVector sizes = call["b"].broadcast(get_batch_sizes(a.data), get_batch_sizes(b.data));
  sizes.append({a.data.sym_size(-2), b.data.sym_size(-2)});
  const Tensor bias = check_bias(call, at::kFloat, sizes.back(), "b's rows");
  check_result_size(call["b"], sizes);
  Tensor result = allocate_result(a.data, sizes, at::kFloat);
  if (finish_if_trivial(result, -1, a.data, b.data, bias)) return result;

  const Tensor a_data = narrow_expanded_dims(a.data, a.scale);
  const Tensor a_scale = narrow_expanded_dims(a.scale, a.data);
  const Tensor b_data = narrow_expanded_dims(b.data, b.scale);
  const Tensor b_scale = narrow_expanded_dims(b.scale, b.data);
  const int64_t columns = result.size(-1);
  const int64_t depth = a.channels.expect_int();
  const int64_t total_rows = result.numel() / columns;
  // With one matrix on the right, all rows on the left form one product.
  const bool is_one_product =
      b_scale.numel() == columns * b_scale.size(-1) && a_scale.numel() == total_rows * a_scale.size(-1);
  const int64_t rows = is_one_product ? total_rows : result.size(-2);
  BlockScaledOperands operands(
      {.data = b_data, .scale = b_scale, .format = b_format, .tensor_scale = b.tensor_scale}, bias, result,
      columns);
  operands.set_input({.data = a_data, .scale = a_scale, .format = format});
  run_convolution(make_matmul_shape(rows, depth, columns), operands, total_rows / rows, [&](int64_t item) {
    return BatchOffsets{.input = get_matrix_offset(a_scale, depth, result, item),
                        .weight = get_matrix_offset(b_scale, depth, result, item)};
  });
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_qops, library) {
  define(library,
         "conv2d_block_scaled(Tensor input, Tensor input_scale, Tensor weight, Tensor weight_scale, Tensor? "
         "bias, int[4] pad, int[2] stride, int[2] dilation, str format, *, str? weight_format=None, int "
         "groups=1, int? block_size=None, bool strict=False, Tensor? weight_tensor_scale=None) -> Tensor",
         boxed<conv2d_block_scaled>, Results::floating);
  define(library,
         "matmul_t_block_scaled(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, str "
         "format, *, str? b_format=None, int? block_size=None, Tensor? b_tensor_scale=None) -> Tensor",
         boxed<matmul_t_block_scaled>, Results::floating);
}

}  // namespace qops
