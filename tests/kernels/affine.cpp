// The affine kernels give the portable table's bytes, and touch nothing outside their tile.
#include <cmath>
#include <list>
#include <span>

#include "support.h"

namespace qops::test {
namespace {

enum class Operator { quantize, dequantize, requantize, add, rescale };

DType choose_integer_dtype() { return DType(random_between(int(DType::int8), int(DType::int32))); }
DType choose_float_dtype() { return DType(random_between(int(DType::float16), int(DType::float64))); }

int32_t make_random_code(DType dtype) {
  const int64_t half = int64_t(1) << (8 * get_size(dtype) - 1);
  return dtype == DType::uint8 ? random_between(0, 255) : random_between(-half, half - 1);
}

// Powers of two make ties common.
double make_random_scale() {
  return std::ldexp(one_in(2) ? 1 : random_between(1000, 1999) / 1000.0, -random_between(1, 8));
}

// A tile of random size, and the memory behind its operands.
struct RandomTile : AffineTile {
  std::list<Buffer> buffers;

  explicit RandomTile(const AffineSpec& spec)
      : AffineTile{spec, one_in(3) ? 1 : random_between(2, 12),
                   random_between(1, random_choice({8, 70, 300}))} {}

  Buffer& add_operand(Slot slot, int element_size, bool varies, int padding = 0) {
    const int64_t row = varies ? columns : 1;
    const int64_t stride = slot != kOut && one_in(5) ? 0 : row + (one_in(3) ? random_between(1, 5) : 0);
    Buffer& buffer = buffers.emplace_back(((rows - 1) * stride + row) * element_size + padding);
    operands[slot] = {buffer.data, stride * element_size, varies};
    return buffer;
  }

  template <class T>
  void add_parameter(Slot slot, bool may_vary, auto value) {
    add_operand(slot, sizeof(T), may_vary && one_in(2), kBufferPaddingBytes).template fill<T>(value);
    if (!may_vary) operands[slot].stride = 0;
  }

  // Runs `kernel` on the portable table and on `isa`, and compares the results and the gaps between rows.
  void compare(const Isa& isa, auto kernel) {
    const Buffer& expected = add_operand(kOut, get_size(spec.out), true);
    const Buffer result = expected;
    kernel(get_portable_isa());
    operands[kOut].data = result.data;
    kernel(isa);
    expect(result == expected, "the portable kernel's bytes");
  }
};

template <class Work>
void add_operands(RandomTile& tile, Operator op) {
  const AffineSpec& spec = tile.spec;
  const bool may_vary = op != Operator::add;
  const auto add_source = [&](Slot data, Slot zero, Slot scale) {
    tile.add_operand(data, get_size(spec.in), !one_in(6));
    tile.add_parameter<Work>(zero, may_vary, [&] { return make_random_code(spec.in); });
    tile.add_parameter<Work>(scale, may_vary, [&] {
      return op == Operator::rescale ? std::ldexp(random_between(0, INT32_MAX), -random_between(31, 40))
                                     : make_random_scale();
    });
  };
  if (op == Operator::quantize) {
    Buffer& reals = tile.add_operand(kIn, get_size(spec.in), true);
    // Random bits are mostly tiny or huge.
    if (spec.in == DType::float32 && one_in(2))
      reals.fill<float>([] { return random_between(-999, 999) / 64.0f; });
    if (spec.in == DType::float64 && one_in(2))
      reals.fill<double>([] { return random_between(-999, 999) / 64.0; });
  } else {
    add_source(kIn, kInZero, kInScale);
  }
  if (op == Operator::add) add_source(kOther, kOtherZero, kOtherScale);
  if (op == Operator::dequantize) return;
  tile.add_parameter<Work>(kOutScale, may_vary,
                           [&] { return (op == Operator::rescale ? 1 : 16) * make_random_scale(); });
  tile.add_parameter<int32_t>(kOutZero, may_vary,
                              [&] { return make_random_code(spec.out) / (spec.bounded ? 4 : 1); });
}

AffineKernel get_kernel(const AffineKernels& kernels, Operator op, bool doubles, Rounding rounding,
                        bool reproduces_runtime = false) {
  if (op == Operator::rescale) return kernels.rescale[int(rounding)];
  if (reproduces_runtime && op == Operator::quantize) return kernels.onnx_quantize[doubles];
  if (reproduces_runtime && op == Operator::requantize) return kernels.tvm_requantize[doubles];
  return std::array{kernels.quantize, kernels.dequantize, kernels.requantize, kernels.add}[int(op)][doubles];
}

void check_affine_kernel(const Isa& isa) {
  const Operator op = Operator(random_between(0, 4));
  AffineSpec spec{.in = op == Operator::quantize ? choose_float_dtype() : choose_integer_dtype()};
  spec.out = op == Operator::dequantize ? choose_float_dtype()
             : op == Operator::add      ? spec.in
                                        : choose_integer_dtype();
  spec.rounding = Rounding(random_between(0, op == Operator::rescale      ? 3
                                             : op == Operator::requantize ? 2
                                                                          : 0));
  spec.bounded = get_size(spec.in) <= 2 && one_in(2);
  if (op != Operator::dequantize) {
    std::array<int32_t, 8> codes;
    std::ranges::generate(codes, [&] { return make_random_code(spec.out); });
    spec.quant_min = std::ranges::min(codes);
    spec.quant_max = std::ranges::max(codes);
  }
  const bool doubles = op == Operator::rescale || spec.in == DType::float64 || spec.out == DType::float64 ||
                       (op != Operator::dequantize && one_in(3));
  RandomTile tile(spec);
  doubles ? add_operands<double>(tile, op) : add_operands<float>(tile, op);
  const bool rounds_down = op == Operator::rescale && spec.rounding != Rounding::half_even;
  const bool reproduces_runtime = one_in(3);
  tile.compare(isa, [&](const Isa& table) {
    const FloatMode mode(rounds_down ? FloatMode::round_down : FloatMode::ieee);
    get_kernel(*table.affine, op, doubles, spec.rounding, reproduces_runtime)(tile);
  });
}

// Tiles that are large enough for the 16-bit paths of the 8-bit add and requantize.
void check_byte_arithmetic(const Isa& isa) {
  const Operator op = random_choice({Operator::add, Operator::requantize, Operator::rescale});
  AffineSpec spec{.in = random_choice({DType::int8, DType::uint8}), .bounded = true};
  spec.out = op == Operator::add ? spec.in : random_choice({DType::int8, DType::uint8});
  spec.rounding = op == Operator::requantize ? Rounding(random_between(0, 2)) : Rounding::half_even;
  spec.quant_min = (spec.out == DType::int8 ? -128 : 0) + random_choice({0, 0, 1, 100});
  spec.quant_max = (spec.out == DType::int8 ? 127 : 255) - random_choice({0, 0, 0, 50});
  RandomTile tile(spec);
  tile.columns = random_between(1, random_choice({40, 6000}));
  tile.rows = one_in(2) ? random_between(1, 3) : divide_up(4000, tile.columns);
  const bool has_ties = one_in(2);
  const auto get_scale = [&] {
    return has_ties ? random_between(1, 6) * 0.01 : random_between(1000, 60000) * 1.01e-6;
  };
  const auto add_parameters = [&]<class Work>(Work) {
    const bool has_row_parameters = op != Operator::add && one_in(3);
    const auto add_parameter = [&]<class T>(Slot slot, T, auto get_value) {
      tile.add_operand(slot, sizeof(T), false, kBufferPaddingBytes).template fill<T>(get_value);
      if (!has_row_parameters) tile.operands[slot].stride = 0;
    };
    for (const Slot slot : {kInZero, kOtherZero})
      add_parameter(slot, Work{}, [&] { return make_random_code(spec.in); });
    add_parameter(kOutZero, int32_t{}, [&] { return make_random_code(spec.out); });
    add_parameter(kInScale, Work{}, [&] { return get_scale() * (op == Operator::rescale ? 25 : 1); });
    add_parameter(kOtherScale, Work{}, get_scale);
    add_parameter(kOutScale, Work{}, [&] { return 1 / get_scale(); });
  };
  const bool doubles = op == Operator::rescale;
  doubles ? add_parameters(double{}) : add_parameters(float{});
  tile.add_operand(kIn, 1, !one_in(8));
  if (op == Operator::add) tile.add_operand(kOther, 1, !one_in(8));
  tile.compare(isa, [&](const Isa& table) { get_kernel(*table.affine, op, doubles, spec.rounding)(tile); });
}

void check_fixed_point_add(const Isa& isa) {
  const DType dtype = random_choice({DType::int8, DType::uint8});
  RandomTile tile({.in = dtype,
                   .out = dtype,
                   .quant_min = (dtype == DType::int8 ? -128 : 0) + random_choice({0, 0, 100}),
                   .quant_max = (dtype == DType::int8 ? 127 : 255) - random_choice({0, 0, 50}),
                   .bounded = true});
  for (const Slot slot : {kIn, kOther}) tile.add_operand(slot, 1, !one_in(8));
  tile.add_parameter<int32_t>(kOutZero, false, [&] { return make_random_code(dtype); });
  const bool is_xnnpack = one_in(2);
  const auto add_parameters = [&]<class T>(T, auto get_multiplier, auto get_out_parameter) {
    for (const Slot slot : {kInZero, kOtherZero})
      tile.add_parameter<T>(slot, false, [&] { return make_random_code(dtype); });
    for (const Slot slot : {kInScale, kOtherScale}) tile.add_parameter<T>(slot, false, get_multiplier);
    tile.add_parameter<T>(kOutScale, false, get_out_parameter);
  };
  const auto get_fixed_point = [](int shift) {
    return std::ldexp(random_between(1 << 30, INT32_MAX), -shift);
  };
  if (is_xnnpack) {
    add_parameters(
        int32_t{}, [] { return random_between(8, 1 << 21); }, [] { return random_between(13, 30); });
  } else {
    add_parameters(double{}, [&] { return get_fixed_point(32); }, [&] { return get_fixed_point(50); });
  }
  tile.compare(isa, [&](const Isa& table) {
    const FloatMode mode(FloatMode::round_down);
    (is_xnnpack ? table.affine->xnnpack_add : table.affine->litert_add)(tile);
  });
}

void check_epilogue(const Isa& isa) {
  const bool uses_doubles = one_in(3);
  const bool adds_bias_only = !uses_doubles && one_in(3);
  AffineSpec spec{
      .in = DType::int32, .rounding = Rounding(random_choice({0, 0, 1, 2})), .bounded = one_in(2)};
  const DType float_dtype =
      uses_doubles ? DType::float64 : random_choice({DType::float16, DType::bfloat16, DType::float32});
  spec.out = adds_bias_only || one_in(4) ? float_dtype : choose_integer_dtype();
  spec.quant_min = spec.out == DType::uint8 ? 3 : -100;
  spec.quant_max = 120;
  RandomTile tile(spec);
  const auto get_sum = [&] {
    return spec.bounded ? random_between(-9999, 9999) : make_random_code(DType::int32);
  };
  Buffer& accumulators = tile.add_operand(kIn, 4, true, kBufferPaddingBytes);
  adds_bias_only ? accumulators.fill<float>(get_sum) : accumulators.fill<int32_t>(get_sum);
  const auto add_parameter = [&]<class T>(Slot slot, T, bool varies, auto get_value) {
    tile.add_operand(slot, sizeof(T), varies, kBufferPaddingBytes).template fill<T>(get_value);
    if (slot != kRowScale) tile.operands[slot].stride = 0;
  };
  const auto add_parameters = [&]<class Work>(Work) {
    const bool has_float_bias = adds_bias_only || one_in(2);
    add_parameter(kIntegerBias, int32_t{}, true, [&] { return has_float_bias ? 0 : get_sum(); });
    add_parameter(kInScale, Work{}, true, make_random_scale);
    add_parameter(kOutScale, Work{}, false, make_random_scale);
    add_parameter(kOutZero, int32_t{}, false, [] { return random_between(0, 99); });
    if (has_float_bias) add_parameter(kFloatBias, Work{}, true, make_random_scale);
    if (one_in(3)) add_parameter(kRowScale, Work{}, false, make_random_scale);
  };
  uses_doubles ? add_parameters(double{}) : add_parameters(float{});
  tile.compare(isa, [&](const Isa& table) {
    (adds_bias_only ? table.affine->add_bias : table.affine->scale_accumulators[uses_doubles])(tile);
  });
}

void check_lookup_table(const Isa& isa) {
  const Buffer table(256);
  RandomTile tile({.in = DType::uint8, .out = DType::uint8});
  tile.add_operand(kIn, 1, !one_in(5));
  tile.compare(isa, [&](const Isa& kernels) { kernels.affine->lookup_table(tile, table.data); });
}

void check_parameter_kernels(const Isa& isa) {
  const int64_t count = random_between(1, 200);
  Buffer scales(count * sizeof(float));
  scales.fill<float>(make_random_scale);
  const std::span values(scales.as<float>(), count);
  const bool has_nan = one_in(4);
  if (has_nan) values[random_between(0, count - 1)] = NAN;
  const ValueRange range = isa.affine->find_range(scales.data, DType::float32, count);
  if (has_nan) return expect(std::isnan(range.min) && std::isnan(range.max), "a range of NaN");
  expect(range.min == std::ranges::min(values) && range.max == std::ranges::max(values), "the values' range");

  const Buffer reciprocals(scales.size);
  isa.affine->convert_parameters({.source = scales.data,
                                  .source_dtype = DType::float32,
                                  .destination = reciprocals.data,
                                  .destination_dtype = DType::float32,
                                  .count = count,
                                  .reciprocal = true});
  for (int64_t i = 0; i < count; ++i)
    expect(reciprocals.as<float>()[i] == float(1.0 / values[i]), "the float64 reciprocal, rounded");
}

void check_gather(const Isa& isa) {
  const int size = random_choice({1, 2, 4, 8});
  const int64_t rows = random_between(1, 30);
  const int64_t columns = random_between(1, random_choice({4, 100}));
  const int64_t column_stride = random_choice({0, 1, 1, 3}) * size;
  const int64_t row_stride = (one_in(3) ? 1 : random_between(0, 2 * columns)) * size;
  const Buffer from((rows - 1) * row_stride + (columns - 1) * column_stride + size);
  const Buffer to(rows * columns * size + kBufferPaddingBytes);
  isa.affine->gather({.to = to.data,
                      .from = from.data,
                      .element_size = size,
                      .rows = rows,
                      .columns = columns,
                      .row_stride = row_stride,
                      .column_stride = column_stride});
  for (int64_t i = 0; i < rows * columns; ++i) {
    const uint8_t* source = from.data + i / columns * row_stride + i % columns * column_stride;
    expect(std::memcmp(to.data + i * size, source, size) == 0, "each element at its index");
  }
}

TEST_CASE("affine kernels") { for_each_seed(6000, check_affine_kernel); }
TEST_CASE("8-bit add and requantize") { for_each_seed(2000, check_byte_arithmetic); }
TEST_CASE("fixed-point adds") { for_each_seed(1500, check_fixed_point_add); }
TEST_CASE("parameter ranges and conversions") { for_each_seed(300, check_parameter_kernels); }
TEST_CASE("gather") { for_each_seed(1000, check_gather); }
TEST_CASE("epilogues") { for_each_seed(1500, check_epilogue); }
TEST_CASE("lookup table") { for_each_seed(200, check_lookup_table); }

}  // namespace
}  // namespace qops::test
