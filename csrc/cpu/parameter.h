// Scales, zero points, multipliers and shifts: read from a number or a tensor, checked, and converted once
// per call into what the kernels read. All of it needs FloatMode::ieee.
#pragma once

#include "cpu/affine_loop.h"
#include "cpu/call.h"
#include "cpu/runtime.h"

namespace qops {

// Contiguous values whose sizes broadcast to the data's.
class ParameterArray {
 public:
  explicit ParameterArray(double value) : single_(value), range_{.min = value, .max = value} {}
  // Checks the dtype and the shape. `x` is the data, or null if the parameter must have one element. A
  // parameter whose values are not known, as on meta tensors, has none.
  ParameterArray(const Argument& argument, DTypes dtypes, const Tensor* x);

  void expect_within(const Argument& argument, double low, double high, const auto&... expectation) const {
    if (count_ == 0) return;
    argument.expect(range_.min >= low, expectation..., ", got ", range_.min);
    argument.expect(range_.max <= high, expectation..., ", got ", range_.max);
  }

  // To float32, float64 or int32, with the padding that kernels need.
  ParameterArray convert(DType dtype, bool reciprocal = false) const;

  // function(a, b) over the broadcast of two float64 parameters. The result has no range.
  template <class Function>
  ParameterArray map_with(const ParameterArray& other, Function function) const {
    if (count_ == 0 || other.count_ == 0) return ParameterArray({}, 0, DType::float64);
    if (count_ > 1 && other.count_ > 1 && sizes_ != other.sizes_)
      return expand_with(other).map_with(other.expand_with(*this), function);
    const ParameterArray& larger = count_ > 1 ? *this : other;
    ParameterArray result(larger.sizes_, larger.count_, DType::float64);
    const double* first = get_data<double>();
    const double* second = other.get_data<double>();
    double* values = result.get_data<double>();
    for (int64_t i = 0; i < result.count_; ++i)
      values[i] = function(first[count_ > 1 ? i : 0], second[other.count_ > 1 ? i : 0]);
    return result;
  }

  // Of a converted parameter. One that has a single value repeats it.
  template <class T>
  T get_value(int64_t index) const {
    return get_data<T>()[count_ > 1 ? index : 0];
  }
  int64_t get_count() const { return count_; }
  int64_t get_broadcast_count(const ParameterArray& other) const;
  ValueRange get_range() const { return range_; }
  LoopOperand get_operand() const {
    return {
        .data = get_data<uint8_t>(), .element_size = get_size(dtype_), .sizes = sizes_, .strides = strides_};
  }

 private:
  ParameterArray(c10::IntArrayRef sizes, int64_t count, DType dtype);
  void read_tensor(Tensor tensor, int64_t trailing_dims);
  ParameterArray expand_with(const ParameterArray& other) const;
  template <class T>
  T* get_data() const {
    return static_cast<T*>(const_cast<void*>(count_ > 1 ? array_ : &single_));
  }

  double single_ = 0;
  ValueRange range_{};
  int64_t count_ = 1;
  DType dtype_ = DType::float64;
  const void* array_ = nullptr;  // owned by tensor_ or by buffer_
  Tensor tensor_;
  CpuBuffer buffer_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
};

inline LoopOperands make_loop_operands(
    std::initializer_list<std::pair<Slot, const ParameterArray&>> parameters) {
  LoopOperands operands;
  for (const auto& [slot, parameter] : parameters) operands[slot] = parameter.get_operand();
  return operands;
}

}  // namespace qops
