#include "cpu/parameter.h"

#include <ATen/Dispatch_v2.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/strides.h>

namespace qops {
namespace {

double read_first_element(const Tensor& tensor) {
  return AT_DISPATCH_V2(tensor.scalar_type(), "read_first_element",
                        AT_WRAP([&] { return double(*tensor.const_data_ptr<scalar_t>()); }),
                        AT_EXPAND(AT_INTEGRAL_TYPES_V2), AT_EXPAND(AT_FLOATING_TYPES), at::kHalf,
                        at::kBFloat16);
}

// Returns how many dimensions of x come after those of the parameter.
int64_t check_shape(const Argument& argument, const Tensor* x) {
  const SymIntArrayRef sizes = argument.value.toTensor().sym_sizes();
  argument.expect(x != nullptr, "have one element, got shape ", sizes);
  const SymIntArrayRef x_sizes = x->sym_sizes();
  if (const Argument axis = argument.call["axis"]; axis.has_value()) {
    const int64_t dim = (axis.value.toInt() + x->dim()) % x->dim();
    const SymIntArrayRef channels = x_sizes.slice(dim, 1);
    argument.expect(argument.has_sizes(channels), "have shape ", channels, " (axis ", axis.value.toInt(),
                    " of x), got ", sizes);
    return x->dim() - 1 - dim;
  }
  const bool broadcasts =
      sizes.size() <= x_sizes.size() && std::equal(sizes.rbegin(), sizes.rend(), x_sizes.rbegin(),
                                                   [](const SymInt& size, const SymInt& x_size) {
                                                     return TORCH_GUARD_OR_FALSE(size.sym_eq(1)) ||
                                                            evaluate_condition(size.sym_eq(x_size));
                                                   });
  argument.expect(broadcasts, "broadcast to x's shape ", x_sizes, ", got ", sizes);
  return 0;
}

}  // namespace

ParameterArray::ParameterArray(const Argument& argument, DTypes dtypes, const Tensor* x) {
  const c10::IValue& value = argument.value;
  if (value.isDouble()) {
    single_ = value.toDouble();
  } else if (value.isInt()) {
    single_ = value.toInt();
  } else if (value.isTensor()) {
    const Tensor& tensor = argument.check_tensor(dtypes, /*allow_cpu_scalar=*/true);
    const int64_t trailing_dims =
        TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(1)) ? 0 : check_shape(argument, x);
    count_ = 0;
    if (!tensor.is_meta()) read_tensor(tensor, trailing_dims);
  } else if (value.isNone()) {
    const Argument constants = argument.call["constants"];
    const size_t position = &value - &argument.call.first().value;
    argument.expect(constants.has_value() && position < constants.value.toListRef().size(),
                    "be a tensor, got None");
    single_ = constants.value.toListRef()[position].toDouble();
  } else if (value.isSymFloat() || value.isSymInt()) {
    count_ = 0;
  } else {
    argument.expect(value.isBool(), "be a real number");
    single_ = value.toBool();
  }
  range_ = count_ > 1 ? get_current_isa().affine->find_range(array_, dtype_, count_)
                      : ValueRange{.min = single_, .max = single_};
}

ParameterArray::ParameterArray(c10::IntArrayRef sizes, int64_t count, DType dtype)
    : count_(count), dtype_(dtype) {
  if (count <= 1) return;
  sizes_.assign(sizes.begin(), sizes.end());
  strides_ = c10::contiguous_strides(sizes);
  const int64_t byte_count = count * get_size(dtype);
  buffer_.reset(c10::alloc_cpu(byte_count + kBufferPaddingBytes));
  array_ = buffer_.get();
  std::memset(get_data<uint8_t>() + byte_count, 0, kBufferPaddingBytes);
}

void ParameterArray::read_tensor(Tensor tensor, int64_t trailing_dims) {
  if (tensor.numel() == 0) return;
  if (!tensor.is_contiguous()) {
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.stride(dim) == 0) tensor = tensor.narrow(dim, 0, 1);
    }
    tensor = tensor.contiguous();
  }
  // Symmetric schemes pass a whole tensor of zeros. One value is faster.
  const int64_t element_size = tensor.element_size();
  if (std::memcmp(get_bytes(tensor), get_bytes(tensor) + element_size, tensor.nbytes() - element_size) == 0) {
    count_ = 1;
    single_ = read_first_element(tensor);
    return;
  }
  // The kernels do not read uint16, uint32, uint64 and 16-bit floats.
  const ScalarType dtype = tensor.scalar_type();
  tensor_ = c10::isBarebonesUnsignedType(dtype) || c10::isReducedFloatingType(dtype) ? tensor.to(at::kDouble)
                                                                                     : tensor;
  array_ = tensor_.const_data_ptr();
  count_ = tensor_.numel();
  dtype_ = to_kernel_dtype(tensor_.scalar_type());
  sizes_.assign(tensor_.sizes().begin(), tensor_.sizes().end());
  sizes_.append(trailing_dims, 1);
}

ParameterArray ParameterArray::convert(DType dtype, bool reciprocal) const {
  ParameterArray result(sizes_, count_, dtype);
  result.range_ = reciprocal ? ValueRange{.min = 1 / range_.max, .max = 1 / range_.min} : range_;
  get_current_isa().affine->convert_parameters({.source = get_data<void>(),
                                                .source_dtype = dtype_,
                                                .destination = result.get_data<void>(),
                                                .destination_dtype = dtype,
                                                .count = count_,
                                                .reciprocal = reciprocal});
  return result;
}

int64_t ParameterArray::get_broadcast_count(const ParameterArray& other) const {
  return c10::multiply_integers(at::infer_size_dimvector(sizes_, other.sizes_));
}

ParameterArray ParameterArray::expand_with(const ParameterArray& other) const {
  const c10::DimVector sizes = at::infer_size_dimvector(sizes_, other.sizes_);
  ParameterArray result(sizes, c10::multiply_integers(sizes), DType::float64);
  at::from_blob(result.get_data<double>(), sizes, at::kDouble)
      .copy_(at::from_blob(get_data<double>(), sizes_, at::kDouble));
  return result;
}

}  // namespace qops
