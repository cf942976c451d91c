#include "cpu/autograd.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

namespace qops {
namespace {

using torch::autograd::variable_list;

struct QuantizedBackward : torch::autograd::Node {
  std::string error_message;  // empty if the gradient passes to the only input

  // The engine sums the gradient down to the shape of the bias.
  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(error_message.empty(), error_message);
    return std::move(gradients);
  }
  std::string name() const override { return "QuantizedBackward"; }
};

std::string format_error(const c10::FunctionSchema& schema, const std::string& argument) {
  return c10::str(schema.name().substr(schema.name().rfind(':') + 1),
                  ": cannot differentiate with respect to ", argument,
                  "; detach it, or train with torch_qops.mx");
}

void redispatch_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// The result's gradient passes to the argument named `differentiable`.
void run_with_one_gradient(std::string_view differentiable, const c10::OperatorHandle& op,
                           c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto values = torch::jit::last(*stack, schema.arguments().size());
  c10::intrusive_ptr<QuantizedBackward> node;
  at::Tensor result_tangent;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].isTensor() || !values[i].toTensor().defined()) continue;
    const at::Tensor& input = values[i].toTensor();
    const std::string& name = schema.arguments()[i].name();
    if (const at::Tensor& tangent = input._fw_grad(0); tangent.defined()) {
      TORCH_CHECK(name == differentiable, format_error(schema, name));
      result_tangent = tangent;
    }
    if (input.requires_grad() && c10::GradMode::is_enabled()) {
      TORCH_CHECK(!schema.returns().empty(), format_error(schema, name));
      if (!node) node = c10::make_intrusive<QuantizedBackward>();
      node->add_next_edge(torch::autograd::impl::gradient_edge(input));
      if (name != differentiable) node->error_message = format_error(schema, name);
    }
  }
  redispatch_below_autograd(op, keys, stack);
  if (node && stack->back().toTensor().is_floating_point())
    torch::autograd::set_history(stack->back().toTensor(), node);
  if (result_tangent.defined()) {
    const at::Tensor& result = stack->back().toTensor();
    result._set_fw_grad(result_tangent.expand_as(result).clone(c10::MemoryFormat::Contiguous), 0, false);
  }
}

// The positions of a layer's leading tensor arguments.
enum LayerTensor { kInput, kWeightData, kWeightScale, kBias, kFloatWeight, kLayerTensorCount };
constexpr LayerTensor kDifferentiableTensors[] = {kInput, kBias, kFloatWeight};

struct LayerBackward : torch::autograd::Node {
  std::string operator_name;
  std::vector<c10::SymInt> input_sizes;
  std::array<torch::autograd::SavedVariable, kLayerTensorCount> tensors;  // empty if not needed
  torch::jit::Stack other_arguments;

  variable_list apply(variable_list&& gradients) override {
    if (!gradients[0].defined()) return variable_list(std::size(kDifferentiableTensors));
    c10::List<bool> needs_grad;
    for (size_t i = 0; i < std::size(kDifferentiableTensors); ++i)
      needs_grad.push_back(task_should_compute_output(i));
    torch::jit::Stack stack{gradients[0], input_sizes, needs_grad};
    for (const torch::autograd::SavedVariable& saved : tensors) {
      const at::Tensor tensor = saved.unpack();
      stack.push_back(tensor.defined() ? c10::IValue(tensor) : c10::IValue());
    }
    stack.insert(stack.end(), other_arguments.begin(), other_arguments.end());
    c10::Dispatcher::singleton()
        .findSchemaOrThrow((operator_name + "_backward").c_str(), "")
        .callBoxed(stack);
    variable_list results;
    for (const c10::IValue& result : stack)
      results.push_back(result.isNone() ? at::Tensor() : result.toTensor());
    return results;
  }
  void release_variables() override {
    for (torch::autograd::SavedVariable& saved : tensors) saved.reset_data();
  }
  std::string name() const override { return "MXLayerBackward"; }
};

}  // namespace

void run_without_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  run_with_one_gradient("", op, keys, stack);
}

void run_with_bias_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            torch::jit::Stack* stack) {
  run_with_one_gradient("bias", op, keys, stack);
}

void run_with_identity_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                torch::jit::Stack* stack) {
  run_with_one_gradient("x", op, keys, stack);
}

void run_with_layer_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                              torch::jit::Stack* stack) {
  static const at::Tensor kUndefined;
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  const auto get_tensor = [&](LayerTensor position) -> const at::Tensor& {
    return values[position].isTensor() ? values[position].toTensor() : kUndefined;
  };
  bool needs_grad = false;
  for (const LayerTensor position : kDifferentiableTensors) {
    const at::Tensor& tensor = get_tensor(position);
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor.defined() || !tensor._fw_grad(0).defined(), op.schema().name(),
                                ": forward-mode differentiation (jvp) is not supported");
    needs_grad |= tensor.defined() && tensor.requires_grad();
  }
  if (!needs_grad || !c10::GradMode::is_enabled()) return redispatch_below_autograd(op, keys, stack);

  const auto node = c10::make_intrusive<LayerBackward>();
  node->set_next_edges(
      torch::autograd::collect_next_edges(get_tensor(kInput), get_tensor(kBias), get_tensor(kFloatWeight)));
  node->operator_name = op.schema().name();
  node->input_sizes = get_tensor(kInput).sym_sizes().vec();
  node->other_arguments.assign(values.begin() + kLayerTensorCount, values.end());
  const auto save = [&](LayerTensor position) {
    node->tensors[position] = torch::autograd::SavedVariable(get_tensor(position), /*is_output=*/false);
  };
  save(kWeightData);
  save(kWeightScale);
  // Only the weight's gradient needs the input, so the input of a frozen layer may be updated in place.
  if (get_tensor(kFloatWeight).defined() && get_tensor(kFloatWeight).requires_grad()) {
    save(kInput);
    save(kFloatWeight);
  }
  redispatch_below_autograd(op, keys, stack);
  torch::autograd::set_history(stack->back().toTensor(), node);
}

}  // namespace qops
