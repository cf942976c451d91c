// Chooses the kernel and the algorithm. The choice never depends on the thread count.
#include "kernels/convolution/input_reader.h"
#include "kernels/targets/isa.h"

namespace qops {
namespace {

// In blocks of one pixel times one channel.
constexpr double kMinWorkPerThread = 60'000;
constexpr int64_t kPackRhsPixels = 7;

// Shorter rows leave the gemv kernel's lanes idle, and longer ones exceed the cache.
constexpr Range kGemvDepths{2 * kBlock, 2048 * kBlock};
constexpr int64_t kMaxTransposedGemvRows = 4;
// With fewer pixels, packing the weights' residuals costs more than int16 saves.
constexpr int64_t kMinSplitPixels = 10;
// The split kernel allocates a list entry for each tap of each pixel.
constexpr int64_t kMaxSplitTaps = 49;

// Without padding or strides, a 1x1 convolution is a product with one long row of pixels.
ConvolutionShape flatten_pixels(ConvolutionShape shape) {
  if (!shape.is_pointwise()) return shape;
  const bool merges_images = shape.input_layout == Layout::nhwc && shape.output_layout == Layout::nhwc;
  const int64_t pixel_count = shape.y.output * shape.x.output * (merges_images ? shape.images : 1);
  shape.images = merges_images ? 1 : shape.images;
  shape.y = {};
  shape.x = {.input = pixel_count, .output = pixel_count};
  return shape;
}

double estimate_work(const ConvolutionShape& shape) {
  const double channels = shape.depth == 1 ? shape.channels * 4 : round_up(shape.channels, 16);
  return double(shape.count_pixels() + kPackRhsPixels) * shape.groups * channels * shape.count_taps() *
         shape.depth / kBlock;
}

bool prefers_gemv(const ConvolutionShape& shape, const GemmKernel& kernel) {
  // Each further row adds a horizontal sum for each channel, which only a long row amortizes.
  return shape.is_pointwise() && shape.images == 1 && shape.count_pixels() <= kernel.max_gemv_rows &&
         shape.depth >= std::max(kGemvDepths.begin, shape.count_pixels() * 64) &&
         shape.depth < kGemvDepths.end;
}

bool prefers_transposed_gemv(const ConvolutionShape& shape) {
  return shape.is_pointwise() && shape.groups == 1 && shape.channels <= kMaxTransposedGemvRows &&
         shape.channels < shape.count_pixels() && shape.depth >= shape.channels * 64 &&
         shape.depth <= InputReader::kCastElements;
}

bool prefers_split(const Plan& plan, const ConvolutionOperands& operands) {
  // One row is faster in the gemv kernel, and has_few_residuals takes a few microseconds.
  const int64_t min_pixels = kFormats[operands.weight_format].is_float8() ? kMinSplitPixels : 2;
  return plan.shape.count_pixels() >= min_pixels && estimate_work(plan.shape) >= kMinWorkPerThread &&
         plan.shape.count_taps() <= kMaxSplitTaps && has_few_residuals(plan, operands);
}

void plan_block_scaled(Plan& plan, const ConvolutionOperands& operands, const Machine& machine) {
  const GemmRegistry& registry = *machine.isa->gemm;
  if (operands.weight_format < kMxFormatCount && prefers_transposed_gemv(plan.shape)) {
    plan.kernel = &registry.block_scaled[operands.weight_format][operands.input_format];
    return plan_transposed_gemv(plan, operands);
  }
  plan.kernel = &registry.block_scaled_split[operands.input_format][operands.weight_format];
  if (!plan.kernel->has_residuals() || !prefers_split(plan, operands))
    plan.kernel = &registry.block_scaled[operands.input_format][operands.weight_format];
  if (prefers_gemv(plan.shape, *plan.kernel)) return plan_gemv(plan, operands);
  plan_implicit_gemm(plan, operands, machine.l2_cache_bytes);
}

void plan_affine(Plan& plan, const ConvolutionOperands& operands, const Machine& machine) {
  const GemmRegistry& registry = *machine.isa->gemm;
  const bool is_symmetric = operands.weight_zero_points.is_symmetric();
  // The inner product's terms are amortized only over enough channels and depth.
  const bool has_small_panels = plan.shape.channels < 32 || plan.shape.x.kernel * plan.shape.depth < 32;
  const bool uses_symmetric_kernel =
      is_symmetric && !(registry.affine_symmetric.add_row_terms && has_small_panels);
  const GemmKernel& direct = uses_symmetric_kernel ? registry.affine_symmetric : registry.affine;
  plan.kernel = &registry.affine;
  if (is_depthwise(plan.shape) && operands.input_zero_points.stride == 0)
    return plan_depthwise(plan, operands);
  if (prefers_gemv(plan.shape, *plan.kernel)) return plan_gemv(plan, operands);
  if (prefers_winograd(plan, direct, is_symmetric))
    return plan_winograd(plan, operands, machine.l2_cache_bytes);
  plan.kernel = &direct;
  plan_implicit_gemm(plan, operands, machine.l2_cache_bytes);
}

}  // namespace

int64_t count_convolution_threads(const ConvolutionShape& shape, int64_t batch_size) {
  return std::clamp<double>(batch_size * estimate_work(shape) / kMinWorkPerThread, 1, INT32_MAX);
}

Plan plan_convolution(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                      const Machine& machine) {
  Plan plan{.shape = flatten_pixels(shape),
            .isa = machine.isa,
            .thread_count = std::min(count_convolution_threads(shape, 1), machine.thread_count)};
  operands.is_affine() ? plan_affine(plan, operands, machine) : plan_block_scaled(plan, operands, machine);
  return plan;
}

}  // namespace qops
