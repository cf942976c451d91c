// Argument checks and schemas that the affine operators and the integer products share.
#pragma once

#include "cpu/parameter.h"

namespace qops {

inline constexpr ScalarType kByteDtypes[] = {at::kChar, at::kByte};
inline constexpr ScalarType kIntegerDtypes[] = {at::kChar, at::kByte, at::kShort, at::kInt};
inline constexpr ScalarType kFloatDtypes[] = {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble};
inline constexpr ScalarType kZeroPointDtypes[] = {at::kChar, at::kByte,   at::kShort,  at::kInt,
                                                  at::kLong, at::kUInt16, at::kUInt32, at::kUInt64};

// The largest double that rounds to a finite float.
inline constexpr double kMaxFloat = 0x1.fffffefffffffp127;
inline constexpr double kMinDivisor = 0x1p-126;

inline std::pair<int64_t, int64_t> get_limits(ScalarType dtype) {
  const int64_t half = int64_t(1) << (8 * c10::elementSize(dtype) - 1);
  return dtype == at::kByte ? std::pair{int64_t(0), 2 * half - 1} : std::pair{-half, half - 1};
}

inline ScalarType get_working_type(const Tensor& x, ScalarType result) {
  return result == at::kInt || result == at::kDouble || x.scalar_type() == at::kDouble ? at::kDouble
                                                                                       : at::kFloat;
}

inline void expect_scale(const Argument& argument, const ParameterArray& scale, ScalarType type) {
  const double largest = type == at::kDouble ? std::numeric_limits<double>::max() : kMaxFloat;
  scale.expect_within(argument, 0, largest, "be finite in ", type, " and not negative");
}

inline void expect_divisor(const Argument& argument, const ParameterArray& scale) {
  scale.expect_within(argument, kMinDivisor, INFINITY, "be at least 2^-126");
}

inline void expect_integers(const Argument& argument, const ParameterArray& integers,
                            std::pair<int64_t, int64_t> limits) {
  integers.expect_within(argument, limits.first, limits.second, "be in [", limits.first, ", ", limits.second,
                         "]");
}

// Reads `quant_min` and `quant_max` for an integer result.
inline void check_quant_range(const Call& call, ScalarType dtype, AffineSpec& spec) {
  const auto [low, high] = get_limits(dtype);
  const Argument quant_min = call["quant_min"];
  const Argument quant_max = call["quant_max"];
  spec.quant_min = quant_min.has_value() ? quant_min.check_integer(low, high) : low;
  spec.quant_max = quant_max.has_value() ? quant_max.check_integer(low, high) : high;
  quant_min.expect(spec.quant_min <= spec.quant_max, "be at most quant_max (", spec.quant_max, "), got ",
                   spec.quant_min);
}

enum class Compute { float32, float64, int64, tvm_float32, tvm_float64 };
inline constexpr std::string_view kComputeNames[] = {"float32", "float64", "int64", "tvm_float32",
                                                     "tvm_float64"};

// Accepts the modes of Compute up to and including `last`.
inline Compute check_compute(const Argument& argument, Rounding rounding, ScalarType default_type,
                             Compute last = Compute::int64) {
  const bool twice = rounding == Rounding::twice;
  if (!argument.has_value())
    return twice ? Compute::int64 : default_type == at::kDouble ? Compute::float64 : Compute::float32;
  const Compute compute = Compute(argument.check_choice(std::span(kComputeNames).first(int(last) + 1)));
  argument.expect(!twice || compute == Compute::int64, "be int64 (rounding is double), got ",
                  argument.value.toStringView());
  return compute;
}

// In `arguments`, SCALE and ZERO stand for the parameters' types. Each keyword starts with a comma.
struct AffineSchema {
  std::string name;
  std::string arguments;
  std::string keywords;
  bool has_axis = true;
  bool has_out = true;
};
inline constexpr char kQuantRangeKeywords[] = ", int? quant_min=None, int? quant_max=None";

inline void define_overloads(torch::Library& library, const AffineSchema& schema, BoxedKernel kernel,
                             Results results = Results::integer) {
  const auto define_overload = [&](const char* overload, const char* scale_type, const char* zero_type,
                                   const std::string& keywords, const char* result) {
    std::string text = schema.name + overload + "(" + schema.arguments + (keywords.empty() ? "" : ", *") +
                       keywords + ") -> " + result;
    c10::ReplaceAll(text, "SCALE", scale_type);
    c10::ReplaceAll(text, "ZERO", zero_type);
    define(library, text, kernel, results);
  };
  const std::string tensor_keywords = (schema.has_axis ? ", int? axis=None" : "") + schema.keywords;
  const std::string out = ", Tensor(a!) out";
  define_overload("", "Scalar", "SymInt", schema.keywords, "Tensor");
  if (schema.has_out) define_overload(".out", "Scalar", "SymInt", schema.keywords + out, "()");
  define_overload(".tensor", "Tensor", "Tensor", tensor_keywords, "Tensor");
  if (schema.has_out) define_overload(".tensor_out", "Tensor", "Tensor", tensor_keywords + out, "()");
  // For compilers, which would fill a tensor with each constant on every call. A parameter that is None has
  // its value in `constants`, at its own position.
  define_overload(".mixed", "Tensor?", "Tensor?", tensor_keywords + ", float[] constants", "Tensor");
}

}  // namespace qops
