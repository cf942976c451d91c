// The `compute` modes of requantize and the add that reproduce TVM, XNNPACK and LiteRT. These runtimes hold
// their scales in float32.
#pragma once

#include "cpu/affine_call.h"

namespace qops {

inline Tensor run_tvm_requantize(AffineCall& affine, DType working) {
  const ParameterArray in_scale = affine.read_scale("in_scale", at::kFloat).convert(DType::float32);
  const ParameterArray in_zero = affine.read_in_zero_point("in_zero_point");
  const ParameterArray out_scale = affine.read_divisor("out_scale", at::kFloat).convert(DType::float32);
  const ParameterArray out_zero = affine.read_out_zero_point("out_zero_point");
  // The factor 2 is a margin for the zero point, which is added before rounding.
  affine.set_bounded(in_scale.get_range().max / out_scale.get_range().min, 2, out_zero);
  const ParameterArray dividend = in_scale.convert(working);
  const ParameterArray divisor = out_scale.convert(working);
  return affine.run_kernel(
      get_current_isa().affine->tvm_requantize,
      make_loop_operands(
          {{kInScale, dividend}, {kInZero, in_zero}, {kOutScale, divisor}, {kOutZero, out_zero}}));
}

// The add in fixed point. Each flow turns the three scales into its kernel's parameters.
class RuntimeAddCall {
 public:
  RuntimeAddCall(const Call& call, const Tensor& a, const Tensor& b)
      : call_(call), affine_(call, a, a.scalar_type(), at::kDouble, &b) {
    call.first().expect(a.element_size() == 1, "have dtype ", DTypes(kByteDtypes), " (compute is ",
                        call["compute"].value.toStringView(), "), got ", a.scalar_type());
    for (int i = 0; i < 2; ++i) {
      scales_[i] = read_float(affine_.read_scale(kScaleNames[i], at::kFloat));
      zero_points_[i] = affine_.read_in_zero_point(i ? "b_zero_point" : "a_zero_point");
    }
    out_scale_ = read_float(affine_.read_divisor("out_scale", at::kFloat));
    out_zero_point_ = affine_.read_out_zero_point("out_zero_point");
  }

  Tensor run_xnnpack() {
    const float ratios[] = {scales_[0] / out_scale_, scales_[1] / out_scale_};
    for (int i = 0; i < 2; ++i) {
      call_[kScaleNames[i]].expect(!has_values_ || (ratios[i] >= 0x1p-10f && ratios[i] < 0x1p8f),
                                   "be in [2^-10, 2^8) times out_scale (compute is xnnpack), got a ratio of ",
                                   double(ratios[i]));
    }
    const int shift = has_values_ ? 20 - std::ilogb(std::max(ratios[0], ratios[1])) : 0;
    const auto get_multiplier = [&](int i) {
      return has_values_ ? std::nearbyint(std::ldexp(ratios[i], shift)) : 0;
    };
    return run_kernel(get_current_isa().affine->xnnpack_add,
                      {get_multiplier(0), get_multiplier(1), double(shift)}, DType::int32, FloatMode::ieee);
  }

  Tensor run_litert() {
    for (int i = 0; i < 2 && has_values_; ++i) {
      const Argument argument = call_[kScaleNames[i]];
      const double ratio = double(scales_[i]) / out_scale_;
      argument.expect(scales_[i] > 0, "be positive in torch.float32 (compute is litert), got 0");
      argument.expect(ratio < 0x1p19, "be under 2^19 times out_scale (compute is litert), got a ratio of ",
                      ratio);
    }
    const double common_scale = 2.0 * std::max(scales_[0], scales_[1]);
    const auto round_scale = [](double scale) { return compute_scale(to_fixed_point(scale)); };
    affine_.spec.bounded = true;
    return run_kernel(get_current_isa().affine->litert_add,
                      {round_scale(scales_[0] / common_scale), round_scale(scales_[1] / common_scale),
                       round_scale(common_scale / (kLitertInputFactor * out_scale_))},
                      DType::float64, FloatMode::round_down);
  }

 private:
  static constexpr std::string_view kScaleNames[] = {"a_scale", "b_scale"};

  // A scale has no value in a meta tensor or a symbolic number. It then counts as 1, and no kernel runs.
  float read_float(const ParameterArray& scale) {
    has_values_ &= scale.get_count() > 0;
    return scale.get_count() > 0 ? scale.get_range().max : 1;
  }

  // `scales` are for kInScale, kOtherScale and kOutScale.
  Tensor run_kernel(AffineKernel kernel, const double (&scales)[3], DType dtype, FloatMode::Mode mode) const {
    const ParameterArray parameters[] = {ParameterArray(scales[0]).convert(dtype),
                                         ParameterArray(scales[1]).convert(dtype),
                                         ParameterArray(scales[2]).convert(dtype),
                                         zero_points_[0].convert(dtype), zero_points_[1].convert(dtype)};
    return affine_.run_kernel(kernel,
                              make_loop_operands({{kInScale, parameters[0]},
                                                  {kOtherScale, parameters[1]},
                                                  {kOutScale, parameters[2]},
                                                  {kInZero, parameters[3]},
                                                  {kOtherZero, parameters[4]},
                                                  {kOutZero, out_zero_point_}}),
                              mode);
  }

  const Call& call_;
  AffineCall affine_;
  bool has_values_ = true;
  float scales_[2];
  float out_scale_;
  ParameterArray zero_points_[2] = {ParameterArray(0), ParameterArray(0)};
  ParameterArray out_zero_point_{0};
};

}  // namespace qops
