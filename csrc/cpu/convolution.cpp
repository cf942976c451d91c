#include "cpu/convolution.h"

#include <ATen/Parallel.h>

#include "cpu/runtime.h"

namespace qops {
namespace {

c10::SmallVector<int64_t, 4> check_list(const Argument& argument, size_t count, int64_t low) {
  const auto values = argument.value.toListRef();
  argument.expect(values.size() == count, "have ", count, " values, got ", values.size());
  c10::SmallVector<int64_t, 4> list;
  for (const c10::IValue& value : values)
    list.push_back(argument.check_range(value.toInt(), low, kMaxGeometryValue));
  return list;
}

}  // namespace

ConvolutionGeometry::ConvolutionGeometry(const Call& call, int64_t axis_count)
    : call_(call),
      groups_(call["groups"].check_integer(1, kMaxGeometryValue)),
      pad_(check_list(call["pad"], 2 * axis_count, 0)),
      stride_(check_list(call["stride"], axis_count, 1)),
      dilation_(check_list(call["dilation"], axis_count, 1)) {}

void ConvolutionGeometry::check_groups(const SymInt& input_channels, const SymInt& filters,
                                       const SymInt& weight_channels) const {
  const Argument groups = call_["groups"];
  const std::string_view input_name = call_.first().name;
  groups.expect((input_channels % groups_).sym_eq(0), "divide ", input_name, "'s ", input_channels,
                " channels, got ", groups_);
  groups.expect((filters % groups_).sym_eq(0), "divide weight's ", filters, " filters, got ", groups_);
  const SymInt group_channels = input_channels / groups_;
  call_["weight"].expect(weight_channels.sym_eq(group_channels), "have ", group_channels, " channels (",
                         input_name, " has ", input_channels, ", groups is ", groups_, "), got ",
                         weight_channels);
}

SymInt ConvolutionGeometry::check_output_size(const Argument& weight, int64_t axis, const SymInt& input,
                                              const SymInt& kernel) const {
  const char* const name = axis + 1 < std::ssize(stride_) ? "height" : "width";
  call_.first().expect(input.maybe_as_int() <= kMaxGeometryValue, "have a ", name, " under 2^31, got ",
                       input);
  weight.expect(kernel.maybe_as_int() <= kMaxGeometryValue, "have a ", name, " under 2^31, got ", kernel);
  const SymInt padded = input + (pad_[2 * axis] + pad_[2 * axis + 1]);
  const SymInt window = (kernel - 1) * dilation_[axis] + 1;
  const SymInt distance = padded - window;
  call_.first().expect(distance.sym_ge(0), "have a padded ", name, " of at least ", window, " (weight's ",
                       name, " with dilation), got ", padded);
  if (const Argument strict = call_["strict"]; strict.has_value() && strict.value.toBool()) {
    call_["stride"].expect((distance % stride_[axis]).sym_eq(0), "divide ", distance, " when strict (padded ",
                           name, " ", padded, " less a window of ", window, "), got ", stride_[axis]);
  }
  return distance / stride_[axis] + 1;
}

c10::SymDimVector ConvolutionGeometry::check_result_sizes(SymIntArrayRef input, SymIntArrayRef weight) const {
  c10::SymDimVector sizes{input[0], check_output_size(call_["weight"], 0, input[1], weight[1]),
                          check_output_size(call_["weight"], 1, input[2], weight[2]), weight[0]};
  check_result_size(call_["pad"], sizes);
  return sizes;
}

ConvolutionShape ConvolutionGeometry::make_shape(int64_t images, c10::IntArrayRef input,
                                                 c10::IntArrayRef kernel, c10::IntArrayRef output,
                                                 int64_t depth, int64_t filters) const {
  const auto make_axis = [&](size_t axis) {
    return Axis{.input = input[axis],
                .output = output[axis],
                .kernel = kernel[axis],
                .pad = pad_[2 * axis],
                .stride = stride_[axis],
                .dilation = dilation_[axis]};
  };
  return {.images = images,
          .y = input.size() == 2 ? make_axis(0) : Axis{},
          .x = make_axis(input.size() - 1),
          .groups = groups_,
          .depth = depth,
          .channels = filters / groups_};
}

Tensor check_bias(const Call& call, DTypes dtypes, const SymInt& output_count, const char* source) {
  const Argument argument = call["bias"];
  if (!argument.has_value()) return {};
  const Tensor& bias = argument.check_tensor(dtypes);
  const bool shared = bias.dim() == 1 && TORCH_GUARD_OR_FALSE(bias.sym_size(0).sym_eq(1));
  argument.expect(shared || argument.has_sizes(output_count), "have shape [", output_count, "] (", source,
                  ") or [1], got ", bias.sym_sizes());
  return bias;
}

void check_result_size(const Argument& error_argument, SymIntArrayRef sizes) {
  double element_count = 1;
  for (const SymInt& size : sizes) element_count *= std::max<int64_t>(1, size.maybe_as_int().value_or(1));
  error_argument.expect(element_count < 0x1p60, "give a result of under 2^60 elements, got ", sizes);
}

void set_result(Epilogue& epilogue, const Tensor& result, int64_t channel_count) {
  epilogue.tile.spec.out = to_kernel_dtype(result.scalar_type());
  epilogue.tile.operands[kOut] = {
      .data = get_mutable_bytes(result), .stride = channel_count * result.element_size(), .varies = true};
  epilogue.element_sizes[kOut] = result.element_size();
}

void run_convolution(const ConvolutionShape& shape, const ConvolutionOperands& operands, int64_t batch_size,
                     c10::function_ref<BatchOffsets(int64_t)> get_offsets) {
  const int64_t pool_size = at::in_parallel_region() ? 1 : at::get_num_threads();
  // From four per thread on, whole products balance well enough. Fewer are each divided into tasks.
  const Plan plan = plan_convolution(
      shape, operands,
      {.isa = &get_current_isa(),
       .l2_cache_bytes = get_l2_cache_bytes(),
       .thread_count = batch_size >= 4 * pool_size ? 1 : pool_size / std::gcd(pool_size, batch_size)});
  const int64_t task_count = plan.count_tasks();
  const auto run_tasks = [&](int64_t begin, int64_t end) {
    const Scratch scratch(plan.scratch_bytes);
    if (batch_size == 1) return plan.run_tasks(plan, operands, {begin, end}, scratch.get_data());
    for (int64_t item = begin / task_count; item * task_count < end; ++item) {
      const BatchOffsets offsets = get_offsets(item);
      ConvolutionOperands item_operands = operands;
      item_operands.input = operands.input.advance(offsets.input);
      item_operands.weight = operands.weight.advance(offsets.weight);
      TileOperand& result = item_operands.epilogue.tile.operands[kOut];
      result.data += item * shape.count_pixels() * result.stride;
      const Range tasks = Range{begin - item * task_count, end - item * task_count} & Range{0, task_count};
      plan.run_tasks(plan, item_operands, tasks, scratch.get_data());
    }
  };
  parallel_for(std::min(pool_size, count_convolution_threads(shape, batch_size)), batch_size * task_count,
               run_tasks);
}

}  // namespace qops
