// The block-scaled casts give the portable table's bytes.
#include <cmath>

#include "support.h"

namespace qops::test {
namespace {

DType choose_float_dtype() { return random_choice({DType::float16, DType::bfloat16, DType::float32}); }

// Keeps the exponents close together, as in real data. Random bits would nearly all encode as zero.
void narrow_exponents(const Buffer& values, DType dtype) {
  const int size = get_size(dtype);
  const uint8_t high_bits = dtype == DType::float16 ? 0x60 : 0x7c;
  const uint8_t shared = generator() & high_bits;
  for (int64_t top = size - 1; top < values.size; top += size) {
    values.data[top] = (values.data[top] & ~high_bits) | shared;
  }
}

// Which NaN a kernel writes is unspecified.
template <class Bits>
void canonicalize_nans(const Buffer& values, Bits infinity) {
  Bits* const begin = values.as<Bits>();
  std::replace_if(
      begin, begin + values.size / sizeof(Bits), [&](Bits bits) { return Bits(bits << 1) >> 1 > infinity; },
      Bits(-1));
}

void check_encode(const Isa& isa) {
  const Format format = random_between(0, kFormatCount - 1);
  const DType dtype = choose_float_dtype();
  const ScaleRule rule = ScaleRule(random_between(0, int(ScaleRule::ceil)));
  const int block_size = kFormats[format].block_size;
  const float tensor_scale = make_random_tensor_scale();
  const bool transposed = one_in(2);
  const int64_t count = random_between(1, 70);
  const int64_t element_stride = transposed ? count + random_between(1, 5) : 1;
  const int64_t block_stride = transposed ? random_between(1, 3) : 1;
  const int64_t blocks = (count - 1) * block_stride + 1;
  const Buffer values((transposed ? (block_size - 1) * element_stride + count : count * block_size) *
                      get_size(dtype));
  if (!one_in(4)) narrow_exponents(values, dtype);

  const Buffer expected[] = {Buffer(blocks * kFormats[format].block_bytes()), Buffer(blocks)};
  const Buffer result[] = {expected[0], expected[1]};
  for (const auto& [table, out] : {std::pair{&get_portable_isa(), expected}, {&isa, result}}) {
    table->casts->encode[format]({.values = values.data,
                                  .dtype = dtype,
                                  .rule = rule,
                                  .tensor_scale = tensor_scale,
                                  .count = count,
                                  .element_stride = element_stride,
                                  .block_stride = block_stride,
                                  .data = out[0].data,
                                  .scale = out[1].data});
  }
  expect(result[1] == expected[1], "the portable kernel's scales");
  expect(result[0] == expected[0], "the portable kernel's elements");
}

void check_float_gather(const Isa& isa) {
  const int64_t rows = random_between(1, 40);
  const int64_t columns = random_between(1, 70);
  const bool is_transposed = one_in(2);
  const int64_t inner_stride = random_choice({1, 1, 2});
  const int64_t outer_stride = (is_transposed ? rows : columns) * inner_stride + random_between(0, 3);
  const int64_t row_stride = is_transposed ? inner_stride : outer_stride;
  const int64_t column_stride = is_transposed ? outer_stride : inner_stride;
  const int64_t padded_columns = round_up(columns, kBlock);
  const Buffer input(((rows - 1) * row_stride + (columns - 1) * column_stride + 1) * sizeof(uint16_t));
  const Buffer output(rows * padded_columns * sizeof(float));
  isa.casts->gather_floats({.input = input.data,
                            .input_end = input.data + input.size,
                            .dtype = DType::bfloat16,
                            .rows = rows,
                            .columns = columns,
                            .row_stride = row_stride,
                            .column_stride = column_stride,
                            .output = output.as<float>(),
                            .output_stride = padded_columns});
  for (int64_t i = 0; i < rows * padded_columns; ++i) {
    const int64_t column = i % padded_columns;
    const uint32_t expected =
        column < columns ? input.as<uint16_t>()[i / padded_columns * row_stride + column * column_stride] : 0;
    expect(output.as<uint32_t>()[i] == expected << 16, "the source element, or zero");
  }
}

void check_decode(const Isa& isa) {
  const Format format = random_between(0, kFormatCount - 1);
  const DType dtype = choose_float_dtype();
  const int64_t count = random_between(1, 20);
  const Buffer data(count * kFormats[format].block_bytes());
  const double tensor_scale = make_random_tensor_scale();
  Buffer scale(count);
  if (one_in(2)) scale.fill<uint8_t>([] { return random_between(100, 145); });

  const Buffer expected(count * kFormats[format].block_size * get_size(dtype));
  const Buffer result = expected;
  for (const auto& [table, out] : {std::pair{&get_portable_isa(), &expected}, {&isa, &result}}) {
    table->casts->decode[format]({.data = data.data,
                                  .scale = scale.data,
                                  .tensor_scale = tensor_scale,
                                  .count = count,
                                  .dtype = dtype,
                                  .values = out->data});
    dtype == DType::float32 ? canonicalize_nans<uint32_t>(*out, 0x7f800000)
                            : canonicalize_nans<uint16_t>(*out, dtype == DType::float16 ? 0x7c00 : 0x7f80);
  }
  expect(result == expected, "the portable kernel's values");
}

TEST_CASE("casts to blocks") { for_each_seed(1500, check_encode); }
TEST_CASE("casts from blocks") { for_each_seed(1000, check_decode); }
TEST_CASE("float gather") { for_each_seed(600, check_float_gather); }

}  // namespace
}  // namespace qops::test
