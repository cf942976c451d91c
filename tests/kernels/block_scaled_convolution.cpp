// The block-scaled convolution stays within its error bound of a sum in doubles, however its work is divided.
#include "convolution_support.h"
#include "kernels/convolution/algorithms.h"

namespace qops::test {
namespace {

ConvolutionShape make_random_shape() {
  ConvolutionShape shape{.groups = random_choice({1, 1, 1, 2}),
                         .channels = random_between(1, random_choice({4, 20, 80}))};
  if (one_in(3)) {
    shape.x.input = shape.x.output = random_between(1, random_choice({4, 30}));
    shape.depth = kBlock * random_between(1, 90);
  } else {
    shape.images = random_between(1, 2);
    shape.y = make_random_axis();
    shape.x = make_random_axis();
    shape.depth = kBlock * random_between(1, one_in(10) ? 12 : 3);
  }
  return shape;
}

// Random blocks, and their exact values.
struct RandomBlocks {
  const Format format;
  double tensor_scale = kFormats[format].has_tensor_scale() ? make_random_tensor_scale() : 1;
  Buffer data;
  Buffer scale;
  std::vector<double> values;

  RandomBlocks(int format_count, int64_t element_count)
      : format(random_between(0, format_count - 1)),
        data(element_count * kFormats[format].storage_bits() / 8),
        scale(element_count / kFormats[format].block_size) {
    const BlockFormat& traits = kFormats[format];
    const int min_scale = random_choice({0, 50, 110, 120, 125, 140, 200, 248});
    scale.fill<uint8_t>([&] { return one_in(20) ? 0 : min_scale + random_between(0, 6); });
    if (traits.has_tensor_scale()) scale.fill<uint8_t>([] { return random_between(0, 0x7e); });
    const bool is_sparse = one_in(4);
    for (int64_t i = 0; i < data.size; ++i) {
      data.data[i] &= traits.is_finite(data.data[i]) ? 0xff : 0xbf;
      if (is_sparse && !one_in(30)) data.data[i] = 0;
    }
    // This many largest elements in each block, all of one sign: the worst case for an int32 sum.
    const int largest_count = one_in(4) ? random_choice({18, 19, 20, 21, 22, 32, 32, 32}) : 0;
    for (int64_t i = 0; i < data.size; ++i) {
      if (i % kBlock < largest_count) data.data[i] = traits.largest_code;
    }
    if (one_in(8)) scale.data[random_between(0, scale.size - 1)] = random_choice({127, 170, 254, kNanScale});
    if (one_in(6)) data.data[random_between(0, data.size - 1)] = random_choice({0x7c, 0xfc, 0x7f, 0xff});
    for (int64_t i = 0; i < element_count; ++i) {
      const int code = traits.storage_bits() == 4 ? data.data[i / 2] >> i % 2 * 4 & 15 : data.data[i];
      const int byte = scale.data[i / traits.block_size];
      const double factor = traits.has_tensor_scale() ? kFormats[kE4m3].value(byte) * tensor_scale
                                                      : power_of_two(byte - kScaleBias);
      values.push_back(byte >= traits.get_nan_scale() ? NAN : traits.value(code) * factor);
    }
  }

  ElementSpan get_elements() const {
    return {.data = data.data,
            .scale = scale.data,
            .size = int64_t(values.size()),
            .element_bits = kFormats[format].storage_bits(),
            .scales_per_block = kBlock / kFormats[format].block_size,
            .tensor_scale = tensor_scale};
  }
};

struct ConvolutionCase {
  const ConvolutionShape shape = make_random_shape();
  const int64_t filter_count = shape.groups * shape.channels;
  const int64_t input_pixel_count = shape.images * shape.y.input * shape.x.input;
  const RandomBlocks input{kMxFormatCount, input_pixel_count * shape.groups * shape.depth};
  RandomBlocks weight{kFormatCount, filter_count * shape.count_taps() * shape.depth};
  Buffer bias{4 * filter_count + kBufferPaddingBytes};

  ConvolutionCase() {
    bias.fill<float>([is_zero = one_in(2)] { return is_zero ? 0 : random_between(-99, 99) / 8.0f; });
  }

  ConvolutionOperands make_operands(const Isa& isa) const {
    Epilogue epilogue{.kernel = isa.affine->add_bias, .tile = {.spec = {.in = DType::float32}}};
    epilogue.tile.operands[kFloatBias] = {.data = bias.data, .varies = true};
    epilogue.element_sizes[kFloatBias] = sizeof(float);
    return {.input = input.get_elements(),
            .weight = weight.get_elements(),
            .epilogue = epilogue,
            .input_format = input.format,
            .weight_format = weight.format};
  }

  void check_output(float actual, int64_t pixel, int64_t filter) const {
    double exact = bias.as<float>()[filter];
    double magnitudes = std::abs(exact);
    for_each_tap(shape, pixel, [&](int64_t input_pixel, int64_t tap) {
      if (input_pixel < 0) return;
      const double* const weights = &weight.values[(filter * shape.count_taps() + tap) * shape.depth];
      const double* const inputs =
          &input.values[(input_pixel * shape.groups + filter / shape.channels) * shape.depth];
      for (int64_t i = 0; i < shape.depth; ++i) {
        const double product = inputs[i] * weights[i];
        exact += product;
        magnitudes += std::isfinite(product) ? std::abs(product) : 0;
      }
    });
    if (std::isnan(exact)) return expect(std::isnan(actual), "NaN where the exact sum is");
    if (magnitudes >= 0x1p127) return;
    const double bound = (shape.count_taps() * shape.depth + 1) * (0x1p-23 * magnitudes + 0x1p-94);
    expect(actual == exact || std::abs(actual - exact) <= bound, "an error within the bound");
  }
};

// Which NaN a kernel writes is unspecified.
bool have_same_bits(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) || (std::isnan(a) && std::isnan(b));
}

void check_error_bound(const Isa& isa) {
  const ConvolutionCase test_case;
  const ConvolutionOperands operands = test_case.make_operands(isa);
  // The sample would reject random codes, most of whose blocks have residuals.
  const GemmKernel& split_kernel =
      isa.gemm->block_scaled_split[operands.input_format][operands.weight_format];
  const bool forces_split = split_kernel.has_residuals() && one_in(2);
  const auto run = [&](int64_t thread_count, int64_t l2_cache_bytes) {
    Plan plan{.shape = test_case.shape, .isa = &isa, .kernel = &split_kernel, .thread_count = thread_count};
    if (forces_split) {
      plan_implicit_gemm(plan, operands, l2_cache_bytes);
    } else {
      plan = plan_convolution(test_case.shape, operands,
                              {.isa = &isa, .l2_cache_bytes = l2_cache_bytes, .thread_count = thread_count});
    }
    return run_plan(plan, operands, DType::float32);
  };
  const Buffer serial = run(1, 1 << 20);
  const Buffer parallel = run(random_between(2, 9), random_choice({16 << 10, 1 << 20}));
  for (int64_t i = 0; i < serial.size / 4; ++i) {
    expect(have_same_bits(serial.as<float>()[i], parallel.as<float>()[i]), "the same bits for any partition");
    test_case.check_output(serial.as<float>()[i], i / test_case.filter_count, i % test_case.filter_count);
  }
}

int64_t get_index(Layout layout, int64_t plane_size, int64_t channel_count, int64_t pixel, int64_t channel) {
  if (layout == Layout::nhwc) return pixel * channel_count + channel;
  return (pixel / plane_size * channel_count + channel) * plane_size + pixel % plane_size;
}

// With small integers as operands, every order of summation gives the same bits.
void check_float_input(const Isa& isa) {
  ConvolutionCase test_case;
  const ConvolutionShape& shape = test_case.shape;
  const uint8_t unit_scale = kFormats[test_case.weight.format].has_tensor_scale() ? 0x38 : kScaleBias;
  test_case.weight.scale.fill<uint8_t>([&] { return unit_scale; });
  test_case.weight.tensor_scale = 1;
  const int64_t depth = shape.depth - random_choice({0, 0, 5});
  const int64_t channel_count = shape.groups * depth;
  ConvolutionShape layer_shape = shape;
  layer_shape.input_layout = Layout(random_between(0, 1));
  layer_shape.output_layout = Layout(random_between(0, 1));
  const Buffer values(test_case.input_pixel_count * channel_count * sizeof(float));
  std::vector<float> padded(test_case.input.values.size());
  for (int64_t i = 0; i < test_case.input_pixel_count * channel_count; ++i) {
    const int64_t index = get_index(layer_shape.input_layout, shape.y.input * shape.x.input, channel_count,
                                    i / channel_count, i % channel_count);
    values.as<float>()[index] = padded[i / depth * shape.depth + i % depth] = random_between(-4, 4);
  }
  isa.casts->encode[test_case.input.format]({.values = reinterpret_cast<uint8_t*>(padded.data()),
                                             .dtype = DType::float32,
                                             .count = test_case.input.scale.size,
                                             .data = test_case.input.data.data,
                                             .scale = test_case.input.scale.data});
  ConvolutionOperands operands = test_case.make_operands(isa);
  if (kFormats[operands.weight_format].is_float8()) operands.weight_format = kMxFormatCount - 1;
  const Machine machine{.isa = &isa, .l2_cache_bytes = 1 << 20, .thread_count = random_between(1, 3)};
  const Buffer expected = run_plan(plan_convolution(shape, operands, machine), operands, DType::float32);
  operands.input = {};
  operands.float_input = {.values = values.data, .dtype = DType::float32, .depth = depth};
  const Buffer actual = run_plan(plan_convolution(layer_shape, operands, machine), operands, DType::float32);
  for (int64_t i = 0; i < expected.size / 4; ++i) {
    const int64_t index =
        get_index(layer_shape.output_layout, shape.y.output * shape.x.output, test_case.filter_count,
                  i / test_case.filter_count, i % test_case.filter_count);
    expect(actual.as<float>()[index] == expected.as<float>()[i], "the result of a separate cast");
  }
}

TEST_CASE("block-scaled convolution") { for_each_seed(500, check_error_bound); }
TEST_CASE("block-scaled convolution of a float input") { for_each_seed(120, check_float_input); }

}  // namespace
}  // namespace qops::test
