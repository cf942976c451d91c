// What the affine operators share: checking and converting their arguments, and making their result.
#pragma once

#include "cpu/affine_checks.h"
#include "cpu/overlap.h"
#include "cpu/runtime.h"

namespace qops {

class AffineCall {
 public:
  // `x` is the first operand. Only the add has `other`, and its parameters are all per tensor.
  AffineCall(const Call& call, const Tensor& x, ScalarType dtype, ScalarType working,
             const Tensor* other = nullptr)
      : spec{to_kernel_dtype(x.scalar_type()), to_kernel_dtype(dtype)},
        call_(call),
        x_(x),
        other_(other),
        dtype_(dtype),
        working_(working) {
    if (const Argument axis = call["axis"]; axis.has_value()) axis.check_integer(-x.dim(), x.dim() - 1);
    if (!c10::isFloatingType(dtype)) check_quant_range(call, dtype, spec);
  }

  AffineSpec spec;

  // These three are checked, but not converted. A scale must be finite in `type`.
  ParameterArray read_scale(std::string_view name, ScalarType type) const {
    const Argument argument = call_[name];
    ParameterArray scale(argument, kFloatDtypes, other_ ? nullptr : &x_);
    expect_scale(argument, scale, type);
    return scale;
  }
  ParameterArray read_divisor(std::string_view name, ScalarType type) const {
    ParameterArray divisor = read_scale(name, type);
    expect_divisor(call_[name], divisor);
    return divisor;
  }
  ParameterArray read_integers(std::string_view name, DTypes dtypes,
                               std::pair<int64_t, int64_t> limits) const {
    const Argument argument = call_[name];
    ParameterArray integers(argument, dtypes, other_ ? nullptr : &x_);
    expect_integers(argument, integers, limits);
    return integers;
  }

  // These four are ready for a kernel.
  ParameterArray read_factor(std::string_view name) const {
    return read_scale(name, working_).convert(to_kernel_dtype(working_));
  }
  ParameterArray read_reciprocal(std::string_view name) const {
    return read_divisor(name, working_).convert(to_kernel_dtype(working_), /*reciprocal=*/true);
  }
  ParameterArray read_in_zero_point(std::string_view name) const {
    return read_integers(name, kZeroPointDtypes, get_limits(x_.scalar_type()))
        .convert(to_kernel_dtype(working_));
  }
  ParameterArray read_out_zero_point(std::string_view name) const {
    return read_integers(name, kZeroPointDtypes, get_limits(dtype_)).convert(DType::int32);
  }

  // Lets the kernel leave out a clamp if it can, given what centered inputs are multiplied by.
  void set_bounded(double in_factor, double out_factor, const ParameterArray& out_zero) {
    constexpr double kRoundingMargin = 1 + 0x1p-20;
    const double largest_real = in_factor * power_of_two(8 * get_size(spec.in)) * kRoundingMargin;
    spec.bounded = largest_real < kMaxFloat && largest_real * out_factor < kSaturationLimit &&
                   std::max(-out_zero.get_range().min, out_zero.get_range().max) < kSaturationLimit;
  }

  // `kernels` is indexed by whether the working type is double.
  Tensor run_kernel(const AffineKernel (&kernels)[2], LoopOperands&& parameters) const {
    return run_kernel(kernels[working_ == at::kDouble], std::move(parameters), FloatMode::ieee);
  }
  Tensor run_kernel(TileFunction kernel, LoopOperands&& operands, FloatMode::Mode mode) const {
    Tensor out = get_destination();
    if (out.is_meta() || out.numel() == 0) return out;
    operands[kOut] = {get_mutable_bytes(out), out.element_size(), out.sizes(), out.strides()};
    operands[kIn] = make_operand(x_);
    if (other_) operands[kOther] = make_operand(*other_);
    const FloatMode inherited_by_new_threads(mode_.get_saved_mode());
    run_affine_kernel(kernel, spec, operands, mode);
    return out;
  }

 private:
  static LoopOperand make_operand(const Tensor& tensor) {
    return {get_bytes(tensor), tensor.element_size(), tensor.sizes(), tensor.strides()};
  }

  // `out` once it is checked, or else a new tensor.
  Tensor get_destination() const {
    const auto same_sizes = [](SymIntArrayRef a, SymIntArrayRef b) {
      return std::ranges::equal(
          a, b, [](const SymInt& i, const SymInt& j) { return TORCH_GUARD_OR_FALSE(i.sym_eq(j)); });
    };
    c10::SymDimVector broadcast;
    SymIntArrayRef sizes = x_.sym_sizes();
    if (other_ && !same_sizes(sizes, other_->sym_sizes()))
      sizes = broadcast = call_["b"].broadcast(sizes, other_->sym_sizes());
    if (const Argument out = call_["out"]; out.has_value()) return check_out(out, sizes);
    if (broadcast.empty() || same_sizes(sizes, x_.sym_sizes())) return allocate_result_like(x_, dtype_);
    return same_sizes(sizes, other_->sym_sizes()) ? allocate_result_like(*other_, dtype_)
                                                  : allocate_result(x_, sizes, dtype_);
  }

  Tensor check_out(const Argument& argument, SymIntArrayRef sizes) const {
    const Tensor& out = argument.check_tensor(dtype_);
    argument.expect(argument.has_sizes(sizes), "have the result's shape ", sizes, ", got ", out.sym_sizes());
    if (out.is_meta()) return out;
    argument.expect(!has_internal_overlap(out), "store each element once, got strides ", out.sym_strides());
    for (const auto& [input, name] : {std::pair{&x_, call_.first().name}, {other_, "b"}}) {
      argument.expect(!input || !has_partial_overlap(out, *input), "alias ", name,
                      " exactly or share no memory with it, got a partial overlap");
    }
    out.unsafeGetTensorImpl()->bump_version();
    return out;
  }

  const FloatMode mode_{FloatMode::ieee};  // for converting parameters
  const Call& call_;
  const Tensor& x_;
  const Tensor* other_;
  ScalarType dtype_;
  ScalarType working_;
};

}  // namespace qops
