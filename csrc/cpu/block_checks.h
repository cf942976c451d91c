// Argument checks that the block-scaled operators share.
#pragma once

#include "cpu/affine_checks.h"
#include "kernels/formats/formats.h"

namespace qops {

// Accepts the first `format_count` formats.
inline Format check_format(const Argument& argument, int format_count = kFormatCount) {
  static constexpr auto kNames = [] {
    std::array<std::string_view, kFormatCount> names;
    std::ranges::transform(kFormats, names.begin(), &BlockFormat::name);
    return names;
  }();
  return argument.check_choice(std::span(kNames).first(format_count));
}

inline void check_block_size(const Call& call, Format format) {
  const Argument argument = call["block_size"];
  if (!argument.has_value()) return;
  const int64_t size = argument.value.toInt();
  argument.expect(size == kFormats[format].block_size, "be ", kFormats[format].block_size, ", got ", size);
}

inline void check_block_multiple(const Argument& argument, const SymInt& channels, Format format) {
  const int size = kFormats[format].block_size;
  argument.expect((channels % size).sym_eq(0), "have a multiple of ", size, " channels, got ", channels);
}

// Layers store their tensor scale as bytes, because loaders cast float buffers to the model's dtype.
inline double read_float64_bytes(const Argument& argument) {
  const Tensor& bytes = argument.value.toTensor();
  argument.expect(argument.has_sizes({8}), "have shape [8] (the bytes of a float64), got ",
                  bytes.sym_sizes());
  double value = 1;
  if (!bytes.is_meta()) std::memcpy(&value, bytes.contiguous().const_data_ptr(), sizeof value);
  return value;
}

// 1 if the argument is None, or a meta tensor.
inline double check_tensor_scale(const Argument& argument, Format format) {
  if (!argument.has_value()) return 1;
  argument.expect(kFormats[format].has_tensor_scale(), "be None for ", kFormats[format].name,
                  ", got a tensor");
  const FloatMode mode(FloatMode::ieee);
  const Tensor& tensor =
      argument.check_tensor({at::kFloat, at::kDouble, at::kByte}, /*allow_cpu_scalar=*/true);
  const ParameterArray scale = tensor.scalar_type() == at::kByte
                                   ? ParameterArray(read_float64_bytes(argument))
                                   : ParameterArray(argument, tensor.scalar_type(), /*x=*/nullptr);
  expect_scale(argument, scale, at::kFloat);
  return scale.get_count() > 0 ? std::abs(scale.get_range().max) : 1;
}

inline int64_t count_elements_per_byte(Format format) { return 8 / kFormats[format].storage_bits(); }

// uint8, and PyTorch's own dtype with the same bytes if there is one.
inline c10::SmallVector<ScalarType, 2> get_data_dtypes(Format format) {
  constexpr std::pair<std::string_view, ScalarType> kNative[] = {{"mxfp8_e4m3", at::kFloat8_e4m3fn},
                                                                 {"mxfp8_e5m2", at::kFloat8_e5m2},
                                                                 {"mxfp4", at::kFloat4_e2m1fn_x2},
                                                                 {"mxint8", at::kChar},
                                                                 {"nvfp4", at::kFloat4_e2m1fn_x2}};
  for (const auto& [name, dtype] : kNative) {
    if (name == kFormats[format].name) return {at::kByte, dtype};
  }
  return {at::kByte};
}

struct BlockOperand {
  const Tensor& data;
  const Tensor& scale;
  Format format;
  SymInt channels;  // elements along the last axis
  double tensor_scale = 1;
};

inline BlockOperand check_operand(const Argument& data, const Argument& scale, Format format, int64_t rank,
                                  bool allow_higher, std::string_view tensor_scale_name = "") {
  const SymIntArrayRef sizes = data.check_tensor(get_data_dtypes(format)).sym_sizes();
  check_rank(data, rank, allow_higher);
  const ScalarType scale_dtype =
      kFormats[format].scale_type == ScaleType::e4m3 ? at::kFloat8_e4m3fn : at::kFloat8_e8m0fnu;
  const SymIntArrayRef scale_sizes = scale.check_tensor({at::kByte, scale_dtype}).sym_sizes();
  check_rank(scale, sizes.size());
  const SymInt channels = sizes.back() * count_elements_per_byte(format);
  const SymInt blocks = channels / kFormats[format].block_size;
  check_block_multiple(data, channels, format);
  const SymIntArrayRef leading = sizes.slice(0, sizes.size() - 1);
  const SymIntArrayRef scale_leading = scale_sizes.slice(0, leading.size());
  for (size_t dim = 0; dim < leading.size(); ++dim) {
    scale.expect(scale_leading[dim].sym_eq(leading[dim]), "have leading sizes ", leading, " (those of ",
                 data.name, "), got ", scale_leading);
  }
  scale.expect(scale_sizes.back().sym_eq(blocks), "have ", blocks, " blocks (", data.name, " has ", channels,
               " channels), got ", scale_sizes.back());
  return {.data = data.value.toTensor(),
          .scale = scale.value.toTensor(),
          .format = format,
          .channels = channels,
          .tensor_scale = check_tensor_scale(data.call[tensor_scale_name], format)};
}

// Through uint8, because PyTorch cannot copy all of its own 8-bit and 4-bit dtypes.
inline Tensor make_contiguous_bytes(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : tensor.view(at::kByte).contiguous();
}

}  // namespace qops
