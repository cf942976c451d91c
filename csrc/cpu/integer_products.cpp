// The convolution and the linear layer of 8-bit affine operands.
#include "cpu/affine_checks.h"
#include "cpu/convolution.h"
#include "cpu/integer_flow.h"
#include "cpu/narrow_groups.h"

namespace qops {
namespace {

// One element, or else exactly `sizes` if there are any.
ParameterArray read_parameter(const Argument& argument, DTypes dtypes, SymIntArrayRef sizes = {}) {
  if (!argument.value.isTensor() || sizes.empty()) return ParameterArray(argument, dtypes, nullptr);
  const Tensor& tensor = argument.check_tensor(dtypes, /*allow_cpu_scalar=*/true);
  argument.expect(TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(1)) || argument.has_sizes(sizes),
                  "have one element or shape ", sizes, ", got shape ", tensor.sym_sizes());
  // An expanded tensor would become a parameter of another shape.
  const c10::IValue contiguous = tensor.is_meta() ? tensor : tensor.contiguous();
  return ParameterArray({.call = argument.call, .name = argument.name, .value = contiguous}, dtypes, &tensor);
}

// `contiguous` is slow for the usual input of a model: NCHW images of three channels, permuted to NHWC.
Tensor make_contiguous_input(const Tensor& x) {
  if (x.dim() != 4 || x.size(3) != 3 || x.is_contiguous() || !x.permute({0, 3, 1, 2}).is_contiguous())
    return x.contiguous();
  Tensor result = allocate_result(x, x.sym_sizes(), x.scalar_type());
  const int64_t plane_size = x.size(1) * x.size(2);
  for (int64_t image = 0; image < x.size(0); ++image) {
    const uint8_t* const planes = get_bytes(x) + image * 3 * plane_size;
    uint8_t* const pixels = get_mutable_bytes(result) + image * 3 * plane_size;
    for (int64_t i = 0; i < plane_size; ++i) {
      pixels[3 * i] = planes[i];
      pixels[3 * i + 1] = planes[plane_size + i];
      pixels[3 * i + 2] = planes[2 * plane_size + i];
    }
  }
  return result;
}

class IntegerProduct {
 public:
  // `row_sizes` is the shape that the input's parameters may have, or empty.
  IntegerProduct(const Call& call, const Tensor& x, const Tensor& weight, SymIntArrayRef row_sizes)
      : call_(call), x_(x), weight_(weight) {
    const SymInt filters = weight.sym_size(0);
    SymInt depth = 1;
    for (const SymInt& size : weight.sym_sizes().slice(1)) depth *= size;
    call["weight"].expect(depth.sym_le(kMaxAffineDepth), "have at most ", kMaxAffineDepth,
                          " elements per output channel, got ", depth);
    dtype_ = call["dtype"].check_dtype(
        {at::kChar, at::kByte, at::kShort, at::kInt, at::kFloat, at::kBFloat16, at::kHalf, at::kDouble});
    spec_.rounding = Rounding(call["rounding"].check_choice(kRoundingNames));
    compute_ = check_compute(call["compute"], spec_.rounding, get_working_type(x, dtype_));
    x_scale_ = read_scale("x_scale", row_sizes);
    x_zero_point_ = read_zero_point("x_zero_point", x.scalar_type(), row_sizes);
    weight_scale_ = read_scale("weight_scale", filters);
    if (call["weight_zero_point"].has_value())
      weight_zero_point_ = read_zero_point("weight_zero_point", weight.scalar_type(), filters);
    if (const Argument bias = call["bias"]; bias.has_value()) {
      bias_ = bias.check_tensor({at::kInt, at::kFloat});
      bias.expect(bias.has_sizes(filters), "have shape [", filters, "], got ", bias_.sym_sizes());
    }
    out_scale_ = read_scale("out_scale", {});
    expect_divisor(call["out_scale"], out_scale_);
    check_result_arguments();
  }

  ScalarType get_dtype() const { return dtype_; }

  void compute_result(const ConvolutionShape& shape, const Tensor& result) const {
    if (compute_ == Compute::float32) return compute_in<float>(shape, result);
    compute_in<double>(shape, result);
  }

 private:
  ParameterArray read_scale(std::string_view name, SymIntArrayRef sizes) const {
    ParameterArray scale = read_parameter(call_[name], kFloatDtypes, sizes);
    expect_scale(call_[name], scale, compute_ == Compute::float64 ? at::kDouble : at::kFloat);
    return scale;
  }

  ParameterArray read_zero_point(std::string_view name, ScalarType dtype, SymIntArrayRef sizes) const {
    const ParameterArray zero_point = read_parameter(call_[name], kZeroPointDtypes, sizes);
    expect_integers(call_[name], zero_point, get_limits(dtype));
    return zero_point.convert(DType::int32);
  }

  void check_result_arguments() {
    const bool has_float_result = c10::isFloatingType(dtype_);
    out_zero_point_ = read_zero_point("out_zero_point", has_float_result ? at::kInt : dtype_, {});
    if (has_float_result) {
      out_zero_point_.expect_within(call_["out_zero_point"], 0, 0, "be 0 (dtype is a float type)");
      for (const Argument bound : {call_["quant_min"], call_["quant_max"]}) {
        if (bound.has_value()) bound.fail("be None (dtype is a float type), got ", bound.value.toInt());
      }
    } else {
      check_quant_range(call_, dtype_, spec_);
    }
    if (compute_ != Compute::int64) return;
    call_["dtype"].expect(!has_float_result, "be an integer type (compute is int64), got ", dtype_);
    call_["bias"].expect(!has_bias(at::kFloat),
                         "have dtype torch.int32 (compute is int64), got torch.float32");
    if (const Argument x_scale = call_["x_scale"]; x_scale.value.isTensor()) {
      const SymInt count = x_scale.value.toTensor().sym_numel();
      x_scale.expect(count.sym_eq(1), "have one element (compute is int64), got ", count);
    }
  }

  bool has_bias(ScalarType dtype) const { return bias_.defined() && bias_.scalar_type() == dtype; }

  template <class T, class Result>
  std::vector<Result> map_bias(auto function) const {
    std::vector<Result> values = make_padded_array<Result>(weight_.size(0));
    if (!has_bias(c10::CppTypeToScalarType<T>::value)) return values;
    const Tensor bias = bias_.contiguous();
    std::transform(bias.const_data_ptr<T>(), bias.const_data_ptr<T>() + bias.numel(), values.begin(),
                   function);
    return values;
  }

  static ZeroPoints get_zero_points(const ParameterArray& parameter, const Tensor& tensor) {
    const bool is_zero = parameter.get_range().min == 0 && parameter.get_range().max == 0;
    return {.is_unsigned = tensor.scalar_type() == at::kByte,
            .values = is_zero ? nullptr : reinterpret_cast<const int32_t*>(parameter.get_operand().data),
            .stride = !is_zero && parameter.get_count() > 1};
  }

  // The epilogue's parameters, in the working type.
  template <class Work>
  struct EpilogueArrays {
    std::vector<Work> ratios;
    std::vector<int32_t> integer_biases;
    std::vector<Work> float_biases;
    std::vector<Work> in_zero_points;
    std::vector<Work> rounding_offsets;
    ParameterArray x_scale{0};
    Work out_scale;
    int32_t out_zero_point;
  };

  template <class T>
  static void set_per_channel(Epilogue& epilogue, Slot slot, std::vector<T>& values) {
    epilogue.tile.operands[slot] = {.data = reinterpret_cast<uint8_t*>(values.data()), .varies = true};
    epilogue.element_sizes[slot] = sizeof(T);
  }

  template <class Work>
  void set_float_flow(Epilogue& epilogue, EpilogueArrays<Work>& arrays,
                      const ParameterArray& weight_scale) const {
    const bool has_row_scales = arrays.x_scale.get_count() > 1;
    // With a scale per row, the epilogue computes the ratio.
    const Work x_scale = has_row_scales ? 1 : arrays.x_scale.template get_value<Work>(0);
    const Work out_scale = has_row_scales ? 1 : arrays.out_scale;
    const int64_t filter_count = weight_.size(0);
    for (int64_t i = 0; i < filter_count; ++i)
      arrays.ratios[i] = x_scale * weight_scale.get_value<Work>(i) / out_scale;
    if (has_row_scales)
      epilogue.tile.operands[kRowScale] = {.data = const_cast<uint8_t*>(arrays.x_scale.get_operand().data),
                                           .stride = sizeof(Work)};
    if (has_bias(at::kFloat)) {
      arrays.float_biases = map_bias<float, Work>(
          [divisor = arrays.out_scale](float bias) { return canonicalize_nan(bias) / divisor; });
      set_per_channel(epilogue, kFloatBias, arrays.float_biases);
    }
    set_per_channel(epilogue, kIntegerBias, arrays.integer_biases);
    epilogue.tile.operands[kOutScale] = {.data = reinterpret_cast<uint8_t*>(&arrays.out_scale)};
    epilogue.kernel = get_current_isa().affine->scale_accumulators[std::is_same_v<Work, double>];
  }

  // It is `rescale`, whose input zero point is minus the bias.
  void set_integer_flow(Epilogue& epilogue, EpilogueArrays<double>& arrays,
                        const ParameterArray& weight_scale) const {
    arrays.rounding_offsets = make_padded_array<double>(weight_.size(0));
    for (int64_t i = 0; i < weight_.size(0); ++i) {
      const double product =
          double(float(arrays.x_scale.get_value<double>(0))) * float(weight_scale.get_value<double>(i));
      const FixedPoint fixed = to_fixed_point(product / float(arrays.out_scale));
      arrays.ratios[i] = compute_scale(fixed);
      arrays.rounding_offsets[i] = compute_rounding_offset(fixed);
    }
    arrays.in_zero_points = map_bias<int32_t, double>([](double bias) { return -bias; });
    set_per_channel(epilogue, kInZero, arrays.in_zero_points);
    set_per_channel(epilogue, kRoundingOffset, arrays.rounding_offsets);
    epilogue.kernel = get_current_isa().affine->rescale[int(spec_.rounding)];
    if (spec_.rounding != Rounding::half_even) epilogue.mode = FloatMode::round_down;
  }

  template <class T>
  static double find_max_magnitude(const std::vector<T>& values) {
    if (values.empty()) return 0;
    const DType dtype = to_kernel_dtype(c10::CppTypeToScalarType<T>::value);
    const ValueRange range = get_current_isa().affine->find_range(values.data(), dtype, values.size());
    return std::max(range.max, -range.min);
  }

  template <class Work>
  bool is_bounded(const EpilogueArrays<Work>& arrays, int64_t depth) const {
    const double max_sum = depth * 255.0 * 255 + find_max_magnitude(arrays.integer_biases);
    const double row_factor =
        arrays.x_scale.get_count() > 1 ? x_scale_.get_range().max / arrays.out_scale : 1;
    const double max_value =
        max_sum * find_max_magnitude(arrays.ratios) * row_factor + find_max_magnitude(arrays.float_biases);
    // With a scale per row, its product with a weight's scale may overflow before the division.
    return max_sum <= INT32_MAX && 2 * max_value < kSaturationLimit &&
           std::abs(double(arrays.out_zero_point)) < kSaturationLimit &&
           x_scale_.get_range().max * weight_scale_.get_range().max < kMaxFloat / 2;
  }

  template <class Work>
  void compute_in(ConvolutionShape shape, const Tensor& result) const {
    constexpr DType kWorkDType = std::is_same_v<Work, float> ? DType::float32 : DType::float64;
    const int64_t filter_count = weight_.size(0);
    EpilogueArrays<Work> arrays{.ratios = make_padded_array<Work>(filter_count),
                                .integer_biases = map_bias<int32_t, int32_t>(std::identity{}),
                                .x_scale = x_scale_.convert(kWorkDType),
                                .out_scale = Work(out_scale_.get_range().max),
                                .out_zero_point = out_zero_point_.get_value<int32_t>(0)};
    Epilogue epilogue{.tile = {.spec = spec_}};
    if (compute_ != Compute::int64) {
      set_float_flow(epilogue, arrays, weight_scale_.convert(kWorkDType));
    } else if constexpr (std::is_same_v<Work, double>) {
      set_integer_flow(epilogue, arrays, weight_scale_.convert(kWorkDType));
    }
    set_per_channel(epilogue, kInScale, arrays.ratios);
    epilogue.tile.operands[kOutZero] = {.data = reinterpret_cast<uint8_t*>(&arrays.out_zero_point)};
    epilogue.tile.spec.bounded = is_bounded(arrays, weight_.numel() / filter_count);
    set_result(epilogue, result, filter_count);
    run_product(shape, epilogue);
  }

  void run_product(ConvolutionShape shape, const Epilogue& epilogue) const {
    const FloatMode inherited_by_new_threads(mode_.get_saved_mode());
    Tensor x = make_contiguous_input(x_);
    Tensor weight = weight_.contiguous();
    ZeroPoints weight_zero_points = get_zero_points(weight_zero_point_, weight);
    if (x.numel() == 0 || weight.numel() == 0) {
      // Every sum is 0, as with one weight of 0.
      shape = make_matmul_shape(shape.count_pixels(), 1, weight.size(0));
      x = allocate_result(x, {shape.x.input}, x.scalar_type()).zero_();
      weight = allocate_result(x, {shape.channels}, at::kChar).zero_();
      weight_zero_points = {};
    }
    widen_narrow_groups(shape, x, weight, weight_zero_points);
    run_convolution(shape, {.input = {.data = get_bytes(x), .size = x.numel()},
                            .weight = {.data = get_bytes(weight), .size = weight.numel()},
                            .epilogue = epilogue,
                            .input_zero_points = get_zero_points(x_zero_point_, x),
                            .weight_zero_points = weight_zero_points});
  }

  const FloatMode mode_{FloatMode::ieee};  // for converting parameters
  const Call& call_;
  const Tensor& x_;
  const Tensor& weight_;
  Tensor bias_;
  ScalarType dtype_;
  Compute compute_;
  AffineSpec spec_{.in = DType::int32};
  ParameterArray x_scale_{0};
  ParameterArray x_zero_point_{0};
  ParameterArray weight_scale_{0};
  ParameterArray weight_zero_point_{0};
  ParameterArray out_scale_{0};
  ParameterArray out_zero_point_{0};
};

const Tensor& check_byte_operand(const Argument& argument, int64_t rank, bool allow_higher = false) {
  const Tensor& tensor = argument.check_tensor(kByteDtypes);
  check_rank(argument, rank, allow_higher);
  return tensor;
}

Tensor quantized_conv2d(const Call& call) {
  const Tensor& x = check_byte_operand(call.first(), 4);
  const Tensor& weight = check_byte_operand(call["weight"], 4);
  const ConvolutionGeometry geometry(call, /*axis_count=*/2);
  geometry.check_groups(x.sym_size(3), weight.sym_size(0), weight.sym_size(3));
  const c10::SymDimVector sizes = geometry.check_result_sizes(x.sym_sizes(), weight.sym_sizes());
  const IntegerProduct product(call, x, weight, /*row_sizes=*/{});
  Tensor result = allocate_result(x, sizes, product.get_dtype());
  if (result.is_meta() || result.numel() == 0) return result;
  product.compute_result(geometry.make_shape(x.size(0), x.sizes().slice(1, 2), weight.sizes().slice(1, 2),
                                             result.sizes().slice(1, 2), weight.size(3), weight.size(0)),
                         result);
  return result;
}

Tensor quantized_linear(const Call& call) {
  const Tensor& x = check_byte_operand(call.first(), 1, /*allow_higher=*/true);
  const Tensor& weight = check_byte_operand(call["weight"], 2);
  call["weight"].expect(weight.sym_size(1).sym_eq(x.sym_size(-1)), "have ", x.sym_size(-1),
                        " channels (as x has), got ", weight.sym_size(1));
  c10::SymDimVector sizes(x.sym_sizes());
  sizes.back() = 1;
  const IntegerProduct product(call, x, weight, sizes);
  sizes.back() = weight.sym_size(0);
  check_result_size(call["weight"], sizes);
  Tensor result = allocate_result(x, sizes, product.get_dtype());
  if (result.is_meta() || result.numel() == 0) return result;
  product.compute_result(make_matmul_shape(result.numel() / weight.size(0), weight.size(1), weight.size(0)),
                         result);
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_qops, library) {
  const std::string operands =
      "Tensor x, SCALE x_scale, ZERO x_zero_point, Tensor weight, Tensor weight_scale, Tensor? bias, ";
  const std::string result = "SCALE out_scale, ZERO out_zero_point, ScalarType dtype";
  const std::string zero_point = ", Tensor? weight_zero_point=None";
  const std::string options =
      std::string(", str? compute=None, str rounding='half_even'") + kQuantRangeKeywords;
  define_overloads(library,
                   {.name = "quantized_conv2d",
                    .arguments = operands + "int[4] pad, int[2] stride, int[2] dilation, " + result,
                    .keywords = zero_point + ", int groups=1" + options,
                    .has_axis = false,
                    .has_out = false},
                   boxed<quantized_conv2d>, Results::not_differentiable);
  define_overloads(library,
                   {.name = "quantized_linear",
                    .arguments = operands + result,
                    .keywords = zero_point + options,
                    .has_axis = false,
                    .has_out = false},
                   boxed<quantized_linear>, Results::not_differentiable);
}

}  // namespace qops
