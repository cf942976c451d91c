// The casts to and from block-scaled formats.
#include "cpu/casts.h"

#include "cpu/runtime.h"
#include "kernels/base/float_mode.h"

namespace qops {
namespace {

constexpr int64_t kMinBlocksPerThread = 768;  // casting these takes about as long as waking a thread
constexpr int64_t kMinStridedPixels = 32;

c10::SymDimVector replace_last_size(const Tensor& tensor, const SymInt& size) {
  c10::SymDimVector sizes(tensor.sym_sizes());
  sizes.back() = size;
  return sizes;
}

// If x is a contiguous [images, channels, pixels] with the channels permuted to the end: the pixels. Else 0.
int64_t count_plane_pixels(const Tensor& x) {
  const int64_t pixels = x.stride(-1);
  int64_t expected = 1;
  for (int64_t dim = x.dim() - 2; dim >= 0; --dim) {
    if (expected == pixels) expected *= x.size(-1);
    if (x.size(dim) > 1 && x.stride(dim) != expected) return 0;
    expected *= x.size(dim);
  }
  return pixels > 1 && x.is_non_overlapping_and_dense() ? pixels : 0;
}

// Encodes `count` of the blocks that `params` covers, from this element and this block on.
void encode_part(Format format, Encoding params, int64_t element, int64_t block, int64_t count) {
  const FloatMode mode(FloatMode::ieee);
  params.values += element * get_size(params.dtype);
  params.data += block * kFormats[format].block_bytes();
  params.scale += block;
  params.count = count;
  get_current_isa().casts->encode[format](params);
}

void encode_rows(Format format, const Encoding& params) {
  parallel_for(compute_thread_count(params.count, kMinBlocksPerThread), params.count,
               [&](int64_t begin, int64_t end) {
                 encode_part(format, params, begin * kFormats[format].block_size, begin, end - begin);
               });
}

// Iterates over strips of pixels, whose results stay in cache until all `depth` blocks of each are written.
void encode_planes(Format format, Encoding params, int64_t pixels, int64_t depth) {
  constexpr int64_t kStripPixels = 512;
  params.element_stride = pixels;
  params.block_stride = depth;
  const int64_t strips = divide_up(pixels, kStripPixels);
  parallel_for(compute_thread_count(params.count, kMinBlocksPerThread), params.count / pixels * strips,
               [&](int64_t begin, int64_t end) {
                 for (int64_t index = begin; index < end; ++index) {
                   const int64_t block = index % depth;
                   const int64_t pixel = index / depth % strips * kStripPixels;
                   const int64_t image = index / depth / strips;
                   encode_part(
                       format, params, (image * depth + block) * kFormats[format].block_size * pixels + pixel,
                       (image * pixels + pixel) * depth + block, std::min(kStripPixels, pixels - pixel));
                 }
               });
}

// Planes with under kMinStridedPixels would leave most lanes of encode_planes empty. They are transposed into
// scratch memory instead, either several images or some of one image's channels at a time.
void encode_small_planes(Format format, const Encoding& params, int64_t pixels, int64_t depth) {
  constexpr int64_t kMaxLanes = 16;  // the kernels encode up to this many blocks at once
  constexpr int64_t kChunkBlocks = kMinStridedPixels * kMaxLanes;
  const int64_t image_count = params.count / (pixels * depth);
  const int64_t chunk_depth = std::min(depth, kChunkBlocks / pixels / kMaxLanes * kMaxLanes);
  const int64_t chunk_images = chunk_depth < depth ? 1 : kChunkBlocks / (pixels * depth);
  const int64_t chunks_per_image = divide_up(depth, chunk_depth);
  const int64_t block_size = kFormats[format].block_size;
  const int64_t block_bytes = block_size * get_size(params.dtype);
  const auto encode_chunks = [&](int64_t begin, int64_t end) {
    Encoding transposed = params;
    const Scratch scratch(kChunkBlocks * block_size * sizeof(float));
    transposed.values = scratch.get_data();
    transposed.dtype = DType::float32;
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const int64_t image = chunk / chunks_per_image * chunk_images;
      const int64_t block = chunk % chunks_per_image * chunk_depth;
      const int64_t images = std::min(chunk_images, image_count - image);
      const int64_t blocks = std::min(chunk_depth, depth - block);
      get_current_isa().casts->gather_floats(
          {.input = params.values + (image * depth + block) * pixels * block_bytes,
           .input_end = params.values + params.count * block_bytes,
           .dtype = params.dtype,
           .rows = pixels,
           .columns = blocks * block_size,
           .row_stride = 1,
           .column_stride = pixels,
           .output = reinterpret_cast<float*>(scratch.get_data()),
           .output_stride = blocks * block_size,
           .matrix_count = images});
      const int64_t first_block = image * pixels * depth + block;
      if (blocks == depth) {
        encode_part(format, transposed, 0, first_block, images * pixels * depth);
        continue;
      }
      for (int64_t pixel = 0; pixel < pixels; ++pixel)
        encode_part(format, transposed, pixel * blocks * block_size, first_block + pixel * depth, blocks);
    }
  };
  parallel_for(compute_thread_count(params.count, kMinBlocksPerThread),
               divide_up(image_count, chunk_images) * chunks_per_image, encode_chunks);
}

std::pair<Tensor, Tensor> cast_to_block_scaled(const Call& call) {
  const Tensor& x = call.first().check_tensor(kCastDtypes);
  const CastOptions options = check_cast_options(call);
  check_block_size(call, options.format);
  check_rank(call.first(), 1, /*allow_higher=*/true);
  check_block_multiple(call.first(), x.sym_size(-1), options.format);
  return encode_tensor(x, options);
}

Tensor cast_from_block_scaled(const Call& call) {
  const Format format = check_format(call["format"]);
  const ScalarType dtype = call["dtype"].check_dtype(kCastDtypes);
  check_block_size(call, format);
  const BlockOperand operand =
      check_operand(call.first(), call["scale"], format, 1, /*allow_higher=*/true, "tensor_scale");
  return decode_tensor(operand, dtype);
}

}  // namespace

CastOptions check_cast_options(const Call& call) {
  const Format format = check_format(call["format"]);
  const ScaleRule rule = ScaleRule(call["scale_rule"].check_choice(kScaleRuleNames));
  const Argument argument = call["tensor_scale"];
  const double tensor_scale = check_tensor_scale(argument, format);
  argument.expect(tensor_scale == 0 || tensor_scale >= kMinTensorScale, "be 0 or at least 2^-120, got ",
                  tensor_scale);
  return {.format = format, .rule = rule, .tensor_scale = tensor_scale};
}

std::pair<Tensor, Tensor> encode_tensor(const Tensor& x, const CastOptions& options) {
  const Format format = options.format;
  const SymInt channels = x.sym_size(-1);
  Tensor data =
      allocate_result(x, replace_last_size(x, channels / count_elements_per_byte(format)), at::kByte);
  Tensor scale = allocate_result(x, replace_last_size(x, channels / kFormats[format].block_size), at::kByte);
  if (x.is_meta() || x.numel() == 0) return {data, scale};

  // gather_floats pads its rows to a multiple of kBlock.
  const int64_t pixels = x.size(-1) % kBlock == 0 ? count_plane_pixels(x) : 0;
  const Tensor values = pixels ? x : x.contiguous();
  const Encoding encoding{.values = get_bytes(values),
                          .dtype = to_kernel_dtype(x.scalar_type()),
                          .rule = options.rule,
                          .tensor_scale = float(options.tensor_scale),
                          .count = scale.numel(),
                          .data = get_mutable_bytes(data),
                          .scale = get_mutable_bytes(scale)};
  if (pixels >= kMinStridedPixels) {
    encode_planes(format, encoding, pixels, scale.size(-1));
  } else if (pixels) {
    encode_small_planes(format, encoding, pixels, scale.size(-1));
  } else {
    encode_rows(format, encoding);
  }
  return {data, scale};
}

Tensor decode_tensor(const BlockOperand& operand, ScalarType dtype) {
  const Format format = operand.format;
  Tensor result = allocate_result(operand.data, replace_last_size(operand.data, operand.channels), dtype);
  if (result.is_meta() || result.numel() == 0) return result;

  const Tensor data = make_contiguous_bytes(operand.data);
  const Tensor scale = make_contiguous_bytes(operand.scale);
  uint8_t* const values = get_mutable_bytes(result);
  parallel_for(compute_thread_count(scale.numel(), kMinBlocksPerThread), scale.numel(),
               [&](int64_t begin, int64_t end) {
                 const FloatMode mode(FloatMode::ieee);
                 get_current_isa().casts->decode[format](
                     {.data = get_bytes(data) + begin * kFormats[format].block_bytes(),
                      .scale = get_bytes(scale) + begin,
                      .tensor_scale = operand.tensor_scale,
                      .count = end - begin,
                      .dtype = to_kernel_dtype(dtype),
                      .values = values + begin * kFormats[format].block_size * result.element_size()});
               });
  return result;
}

TORCH_LIBRARY_FRAGMENT(torch_qops, library) {
  define(library,
         "cast_to_block_scaled(Tensor x, str format, *, str scale_rule=\"tosa\", int? block_size=None, "
         "Tensor? tensor_scale=None) -> "
         "(Tensor data, Tensor scale)",
         boxed<cast_to_block_scaled>, Results::integer);
  define(library,
         "cast_from_block_scaled(Tensor data, Tensor scale, str format, *, ScalarType dtype=float, int? "
         "block_size=None, Tensor? tensor_scale=None) -> Tensor",
         boxed<cast_from_block_scaled>, Results::floating);
}

}  // namespace qops
