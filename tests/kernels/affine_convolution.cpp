// The affine convolution gives the exact sums, with each of its algorithms.
#include "convolution_support.h"

namespace qops::test {
namespace {

enum class Kind { general, matmul, winograd, depthwise };

ConvolutionShape make_random_shape(Kind kind) {
  ConvolutionShape shape{.images = random_between(1, 2),
                         .y = make_random_axis(),
                         .x = make_random_axis(),
                         .groups = random_choice({1, 1, 1, 3}),
                         .depth = random_between(1, random_choice({4, 70})),
                         .channels = random_between(1, random_choice({20, 80}))};
  if (kind == Kind::matmul) {
    const int64_t rows = random_between(1, 20);
    shape = {.x = {.input = rows, .output = rows},
             .depth = random_between(1, random_choice({100, 3000})),
             .channels = shape.channels};
  } else if (kind == Kind::winograd) {
    for (Axis* axis : {&shape.y, &shape.x})
      *axis = make_axis({.input = random_between(6, 16), .kernel = 3, .pad = random_between(0, 2)},
                        random_between(0, 2));
    shape.groups = random_choice({1, 1, 1, 2});
    shape.depth = 2 * random_between(8, 40);
  } else if (kind == Kind::depthwise) {
    if (one_in(2))
      shape.x = make_axis({.input = random_between(20, 60),
                           .kernel = random_between(2, 7),
                           .pad = 3,
                           .stride = random_between(1, 3)},
                          1);
    shape.groups = random_between(1, random_choice({10, 200}));
    shape.depth = 1;
    shape.channels = 1;
  }
  return shape;
}

struct RandomOperand {
  const bool is_unsigned;
  const int64_t zero_point_stride;
  Buffer data;
  Buffer zero_points;
  bool has_zero_points;

  RandomOperand(int64_t size, int64_t zero_point_count, bool is_symmetric)
      : is_unsigned(!is_symmetric && one_in(2)),
        zero_point_stride(zero_point_count > 1),
        data(size),
        zero_points(4 * zero_point_count + kBufferPaddingBytes),
        has_zero_points(!is_symmetric) {
    const int low = is_unsigned ? 0 : -128;
    const bool has_extremes = one_in(3);
    const auto get_code = [&] {
      return low + (has_extremes ? 255 * random_between(0, 1) : random_between(0, 255));
    };
    zero_points.fill<int32_t>([&] { return is_symmetric ? 0 : get_code(); });
    if (has_extremes) data.fill<uint8_t>(get_code);
  }

  ElementSpan get_elements() const { return {.data = data.data, .size = data.size}; }
  ZeroPoints get_zero_points() const {
    return {.is_unsigned = is_unsigned,
            .values = has_zero_points ? zero_points.as<int32_t>() : nullptr,
            .stride = has_zero_points * zero_point_stride};
  }
  int get_centered(int64_t index, int64_t row) const {
    return (is_unsigned ? data.data[index] : int8_t(data.data[index])) -
           zero_points.as<int32_t>()[row * zero_point_stride];
  }
};

void check_sums(const Isa& isa, Kind kind) {
  const ConvolutionShape shape = make_random_shape(kind);
  const int64_t filter_count = shape.groups * shape.channels;
  const int64_t input_pixel_count = shape.images * shape.y.input * shape.x.input;
  const RandomOperand input(input_pixel_count * shape.groups * shape.depth,
                            kind == Kind::matmul && one_in(2) ? input_pixel_count : 1, one_in(5));
  const RandomOperand weight(filter_count * shape.count_taps() * shape.depth, one_in(2) ? filter_count : 1,
                             one_in(2));

  double one = 1;
  double zero = 0;
  Epilogue epilogue{.kernel = isa.affine->requantize[1],
                    .tile = {.spec = {.in = DType::int32, .quant_min = INT32_MIN, .quant_max = INT32_MAX}}};
  for (const Slot slot : {kInScale, kOutScale})
    epilogue.tile.operands[slot].data = reinterpret_cast<uint8_t*>(&one);
  for (const Slot slot : {kInZero, kOutZero})
    epilogue.tile.operands[slot].data = reinterpret_cast<uint8_t*>(&zero);
  const ConvolutionOperands operands{.input = input.get_elements(),
                                     .weight = weight.get_elements(),
                                     .epilogue = epilogue,
                                     .input_zero_points = input.get_zero_points(),
                                     .weight_zero_points = weight.get_zero_points()};
  const Machine machine{.isa = &isa,
                        .l2_cache_bytes = random_choice({16 << 10, 1 << 20}),
                        .thread_count = random_between(1, 5)};
  const Buffer actual = run_plan(plan_convolution(shape, operands, machine), operands, DType::int32);

  for (int64_t i = 0; i < actual.size / 4; ++i) {
    const int64_t filter = i % filter_count;
    int64_t expected = 0;
    for_each_tap(shape, i / filter_count, [&](int64_t pixel, int64_t tap) {
      const int64_t first_input = (pixel * shape.groups + filter / shape.channels) * shape.depth;
      const int64_t first_weight = (filter * shape.count_taps() + tap) * shape.depth;
      for (int64_t k = 0; k < shape.depth && pixel >= 0; ++k)
        expected +=
            input.get_centered(first_input + k, pixel) * weight.get_centered(first_weight + k, filter);
    });
    expect(actual.as<int32_t>()[i] == expected, "the exact sum");
  }
}

TEST_CASE("affine convolution") {
  for_each_seed(200, [](const Isa& isa) { check_sums(isa, Kind::general); });
}
TEST_CASE("affine matrix product") {
  for_each_seed(150, [](const Isa& isa) { check_sums(isa, Kind::matmul); });
}
TEST_CASE("affine 3x3 convolution") {
  for_each_seed(25, [](const Isa& isa) { check_sums(isa, Kind::winograd); });
}
TEST_CASE("affine depthwise convolution") {
  for_each_seed(200, [](const Isa& isa) { check_sums(isa, Kind::depthwise); });
}

}  // namespace
}  // namespace qops::test
