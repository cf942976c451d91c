// The arguments of one operator call, and their checks. Kernels are boxed, so that one function serves every
// overload of an operator, on CPU and on meta tensors, and messages take their names from the schema.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>
#include <sstream>
#include <string_view>

namespace qops {

using at::ScalarType;
using at::Tensor;
using c10::SymInt;
using c10::SymIntArrayRef;
using DTypes = c10::ArrayRef<ScalarType>;

// How values appear in messages. Symbolic sizes appear as the numbers that the caller's tensors have.
std::string format_value(double number);
std::string format_value(const SymInt& size);
std::string format_value(SymIntArrayRef sizes);
std::string format_value(ScalarType dtype);
std::string format_value(DTypes choices);
std::string format_value(std::span<const std::string_view> choices);
template <class T>
  requires(!std::is_class_v<T> || std::is_same_v<T, std::string> || std::is_same_v<T, std::string_view> ||
           std::is_same_v<T, c10::Device>)
std::string format_value(const T& value) {
  return c10::str(value);
}

inline bool evaluate_condition(bool condition) { return condition; }
inline bool evaluate_condition(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

class Call;

struct Argument {
  const Call& call;
  std::string_view name;
  const c10::IValue& value;

  // Unless the condition holds, raises "<operator>: expected <name> to <parts>".
  template <class Condition, class... Parts>
  void expect(const Condition& condition, const Parts&... parts) const {
    if (C10_UNLIKELY(!evaluate_condition(condition))) fail(parts...);
  }
  template <class... Parts>
  [[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) const {
    raise((format_value(parts) + ...));
  }
  [[noreturn]] void raise(const std::string& expectation) const;

  bool has_value() const { return !value.isNone(); }
  // A tensor of one of these dtypes, on the device of the call's first argument.
  const Tensor& check_tensor(DTypes dtypes, bool allow_cpu_scalar = false) const;
  ScalarType check_dtype(DTypes dtypes) const;
  size_t check_choice(std::span<const std::string_view> names) const;
  int64_t check_range(int64_t number, int64_t low, int64_t high) const;
  int64_t check_integer(int64_t low, int64_t high) const { return check_range(value.toInt(), low, high); }
  // Broadcasts this argument's sizes with those of the first.
  c10::SymDimVector broadcast(SymIntArrayRef first_sizes, SymIntArrayRef sizes) const;
  bool has_sizes(SymIntArrayRef sizes) const;
};

class Call {
 public:
  Call(const c10::OperatorHandle& op, const torch::jit::Stack& stack)
      : schema_(op.schema()), values_(torch::jit::last(stack, schema_.arguments().size())) {}

  // The operator's name, without namespace or overload.
  std::string_view name() const;
  Argument first() const { return {*this, schema_.arguments()[0].name(), values_[0]}; }
  // An argument that this overload does not have is None.
  Argument operator[](std::string_view name) const {
    for (size_t i = 0; i < values_.size(); ++i) {
      if (schema_.arguments()[i].name() == name) return {*this, name, values_[i]};
    }
    return {*this, name, kNone};
  }

 private:
  static inline const c10::IValue kNone;
  const c10::FunctionSchema& schema_;
  c10::ArrayRef<c10::IValue> values_;
};

inline void check_rank(const Argument& argument, int64_t rank, bool allow_higher = false) {
  const int64_t actual_rank = argument.value.toTensor().dim();
  argument.expect(allow_higher ? actual_rank >= rank : actual_rank == rank,
                  allow_higher ? "have at least " : "have ", rank, " dimensions, got ", actual_rank);
}

template <auto kernel>
void run_boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto results = kernel(Call(op, *stack));
  torch::jit::drop(*stack, op.schema().arguments().size());
  if (op.schema().returns().empty()) return;
  if constexpr (std::is_same_v<decltype(results), Tensor>) {
    stack->emplace_back(std::move(results));
  } else {
    torch::jit::push(*stack, std::move(results.first), std::move(results.second));
  }
}

// Selects an operator's autograd kernel; autograd.h describes them.
enum class Results { integer, not_differentiable, floating, straight_through, layer };

// Defines one overload, with `kernel` for both CPU and meta tensors.
using BoxedKernel = torch::CppFunction (*)();
void define(torch::Library& library, const std::string& schema, BoxedKernel kernel, Results results);

template <auto kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<run_boxed<kernel>>();
}

}  // namespace qops
