#include "cpu/call.h"

#include <ATen/autocast_mode.h>

#include <charconv>

#include "cpu/autograd.h"

namespace qops {
namespace {

template <class Items>
std::string join(const Items& items, std::string_view before_last) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += i + 1 < items.size() ? ", " : before_last;
    text += format_value(items[i]);
  }
  return text;
}

// For tensors that are lazily negated or conjugated. PyTorch's own fallback crashes on an operator that
// writes to an argument and returns nothing.
void run_with_signs_resolved(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor out = stack->back().toTensor();
  for (c10::IValue& value : std::span(*stack).last(op.schema().arguments().size())) {
    if (value.isTensor()) value = value.toTensor().resolve_neg().resolve_conj();
  }
  const Tensor resolved = stack->back().toTensor();
  op.callBoxed(stack);
  if (!resolved.is_same(out)) out.copy_(resolved);
}

// A layer returns its input's dtype, so only the input is cast.
void run_with_autocast_input(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& input = *(stack->end() - op.schema().arguments().size());
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  const c10::DeviceType device = input.toTensor().device().type();
  input = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), input.toTensor(), device);
  op.callBoxed(stack);
}

}  // namespace

std::string format_value(double number) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, number).ptr};
}
std::string format_value(const SymInt& size) {
  return size.has_hint() ? c10::str(size.guard_int(__FILE__, __LINE__)) : c10::str(size);
}
std::string format_value(SymIntArrayRef sizes) { return "[" + join(sizes, ", ") + "]"; }
std::string format_value(ScalarType dtype) { return c10::str("torch.", c10::getDtypeNames(dtype).first); }
std::string format_value(DTypes choices) { return join(choices, " or "); }
std::string format_value(std::span<const std::string_view> choices) { return join(choices, " or "); }

std::string_view Call::name() const {
  const std::string_view qualified = schema_.name();
  return qualified.substr(qualified.rfind(':') + 1);
}

void Argument::raise(const std::string& expectation) const {
  TORCH_CHECK(false, call.name(), ": expected ", name, " to ", expectation);
}

const Tensor& Argument::check_tensor(DTypes dtypes, bool allow_cpu_scalar) const {
  const Tensor& tensor = value.toTensor();
  expect(tensor.defined(), "be a tensor, got None");
  const ScalarType dtype = tensor.scalar_type();
  expect(std::ranges::find(dtypes, dtype) != dtypes.end(), "have dtype ", dtypes, ", got ", dtype);
  const Argument first = call.first();
  if (&first.value != &value && !(allow_cpu_scalar && tensor.is_cpu() && tensor.dim() == 0)) {
    const c10::Device expected_device = first.value.toTensor().device();
    const c10::Device device = tensor.device();
    expect(device == expected_device, "be on ", expected_device, " (as ", first.name, " is), got ", device);
  }
  return tensor;
}

ScalarType Argument::check_dtype(DTypes dtypes) const {
  const auto found =
      std::ranges::find(dtypes, value.toInt(), [](ScalarType dtype) { return int64_t(dtype); });
  if (found != dtypes.end()) return *found;
  fail("be ", dtypes, ", got ", ScalarType(check_integer(0, int64_t(ScalarType::Undefined) - 1)));
}

size_t Argument::check_choice(std::span<const std::string_view> names) const {
  const std::string_view text = value.toStringView();
  const auto found = std::ranges::find(names, text);
  expect(found != names.end(), "be ", names, ", got ", text);
  return found - names.begin();
}

int64_t Argument::check_range(int64_t number, int64_t low, int64_t high) const {
  expect(number >= low, "be at least ", low, ", got ", number);
  expect(number <= high, "be at most ", high, ", got ", number);
  return number;
}

c10::SymDimVector Argument::broadcast(SymIntArrayRef first_sizes, SymIntArrayRef sizes) const {
  const bool is_longer = sizes.size() > first_sizes.size();
  const SymIntArrayRef longer_sizes = is_longer ? sizes : first_sizes;
  const SymIntArrayRef shorter_sizes = is_longer ? first_sizes : sizes;
  c10::SymDimVector result(longer_sizes.begin(), longer_sizes.end());
  for (size_t i = 0; i < shorter_sizes.size(); ++i) {
    SymInt& size = result[longer_sizes.size() - shorter_sizes.size() + i];
    if (TORCH_GUARD_OR_FALSE(size.sym_eq(1))) {
      size = shorter_sizes[i];
    } else if (!TORCH_GUARD_OR_FALSE(shorter_sizes[i].sym_eq(1))) {
      expect(size.sym_eq(shorter_sizes[i]), "broadcast with ", call.first().name, "'s sizes ", first_sizes,
             ", got ", sizes);
    }
  }
  return result;
}

bool Argument::has_sizes(SymIntArrayRef sizes) const {
  return std::ranges::equal(value.toTensor().sym_sizes(), sizes,
                            [](const SymInt& a, const SymInt& b) { return evaluate_condition(a.sym_eq(b)); });
}

void define(torch::Library& library, const std::string& schema, BoxedKernel kernel, Results results) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  const auto implement = [&](c10::DispatchKey key, torch::CppFunction function) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  using Key = c10::DispatchKey;
  // On quantized tensors, the kernel's checks give a better message than the dispatcher's.
  for (const Key key : {Key::CPU, Key::Meta, Key::QuantizedCPU}) implement(key, kernel());
  using Function = torch::CppFunction;
  switch (results) {
    case Results::integer:
      implement(Key::Autograd, Function::makeFallthrough());
      break;
    case Results::not_differentiable:
      implement(Key::Autograd, Function::makeFromBoxedFunction<run_without_gradient>());
      break;
    case Results::floating:
      implement(Key::Autograd, Function::makeFromBoxedFunction<run_with_bias_gradient>());
      break;
    case Results::straight_through:
      implement(Key::Autograd, Function::makeFromBoxedFunction<run_with_identity_gradient>());
      break;
    case Results::layer:
      implement(Key::Autograd, Function::makeFromBoxedFunction<run_with_layer_gradients>());
      for (const Key key : {Key::AutocastCPU, Key::AutocastCUDA})
        implement(key, Function::makeFromBoxedFunction<run_with_autocast_input>());
  }
  if (!schema.ends_with("-> ()")) return;
  for (const Key key : {Key::Negative, Key::Conjugate}) {
    implement(key, torch::CppFunction::makeFromBoxedFunction<run_with_signs_resolved>());
  }
}

}  // namespace qops
