// The Python module: the choice of instruction set, and a fast path to the dispatcher. On small tensors,
// parsing the arguments of a torch.ops call takes longer than the kernel.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <span>

#include "cpu/runtime.h"

namespace qops {
namespace {

using torch::jit::Stack;

struct Input {
  size_t position;  // among the Python function's arguments
  c10::TypeKind kind;
  bool optional;
  bool is_float_list;
  std::optional<at::ScalarType>
      number_dtype;  // for a scale or zero point that this overload takes as a tensor
};

struct Overload {
  c10::OperatorHandle op;
  std::vector<Input> inputs;
  std::vector<size_t> unused;  // positions that must hold None
};

bool push_integer(PyObject* object, auto&& push) {
  int overflow = 0;
  if (!PyLong_CheckExact(object)) return false;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (!overflow) push(value);
  return !overflow;
}

bool push_number(PyObject* object, auto&& push) {
  if (!PyFloat_CheckExact(object)) return push_integer(object, push);
  push(PyFloat_AS_DOUBLE(object));
  return true;
}

// Takes only plain objects of exactly the expected type.
bool push_argument(Stack& stack, const Input& input, PyObject* object) {
  const auto push = [&](auto value) {
    stack.emplace_back(std::move(value));
    return true;
  };
  if (object == Py_None) return input.optional && push(c10::IValue());
  switch (input.kind) {
    case c10::TypeKind::TensorType: {
      if (THPVariable_CheckExact(object)) return push(THPVariable_Unpack(object));
      const auto wrap = [&](auto number) {
        push(at::detail::scalar_tensor_static(number, input.number_dtype, at::kCPU));
      };
      return input.number_dtype == at::kDouble ? push_number(object, wrap)
                                               : input.number_dtype && push_integer(object, wrap);
    }
    case c10::TypeKind::NumberType:
      return push_number(object, push);
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      return push_integer(object, push);
    case c10::TypeKind::BoolType:
      return PyBool_Check(object) && push(object == Py_True);
    case c10::TypeKind::ScalarTypeType:
      // Inductor writes a default dtype as an integer.
      return THPDtype_Check(object) ? push(reinterpret_cast<THPDtype*>(object)->scalar_type)
                                    : push_integer(object, push);
    case c10::TypeKind::StringType:
      return PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object) &&
             push(
                 std::string(static_cast<const char*>(PyUnicode_DATA(object)), PyUnicode_GET_LENGTH(object)));
    case c10::TypeKind::ListType: {
      if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) return false;
      const std::span items(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object));
      if (input.is_float_list) {
        c10::List<double> floats;
        const auto append = [&](PyObject* item) {
          return push_number(item, [&](double value) { floats.push_back(value); });
        };
        return std::ranges::all_of(items, append) && push(std::move(floats));
      }
      c10::List<int64_t> list;
      list.reserve(items.size());
      const auto append = [&](PyObject* item) {
        return push_integer(item, [&](int64_t value) { list.push_back(value); });
      };
      return std::ranges::all_of(items, append) && push(std::move(list));
    }
    default:
      return false;
  }
}

// For small calls, releasing and reacquiring the GIL costs more than the kernel.
bool is_small(const c10::IValue& value) {
  if (!value.isTensor()) return true;
  const at::Tensor& tensor = value.toTensor();
  return tensor.is_cpu() && tensor.sym_numel().maybe_as_int().value_or(INT64_MAX) <= 4096;
}

Overload describe_overload(const std::string& name, const std::string& overload_name) {
  Overload overload{.op =
                        c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload_name.c_str())};
  for (const c10::Argument& argument : overload.op.schema().arguments()) {
    const auto optional = argument.real_type()->cast<c10::OptionalType>();
    overload.inputs.push_back({.kind = (optional ? optional->getElementType() : argument.real_type())->kind(),
                               .optional = bool(optional),
                               .is_float_list = *argument.type() == *c10::ListType::ofFloats()});
  }
  return overload;
}

bool has_torch_function_state() {
  return at::impl::torch_function_mode_enabled() || at::impl::PythonTorchFunctionTLS::peek_skip_next();
}

// `no_result` is returned for an operator that returns nothing.
PyObject* run_operator(const c10::OperatorHandle& op, Stack& stack, PyObject* no_result) {
  if (std::ranges::all_of(stack, is_small)) {
    op.callBoxed(stack);
  } else {
    const py::gil_scoped_release release;
    op.callBoxed(stack);
  }
  if (stack.empty()) return Py_NewRef(no_result);
  if (stack.size() == 1) return THPVariable_Wrap(std::move(stack[0]).toTensor());
  return py::make_tuple(stack[0].toTensor(), stack[1].toTensor()).release().ptr();
}

// Calls the first of an operator's overloads that accepts the values of `names`, given in that order.
class OverloadDispatcher {
 public:
  OverloadDispatcher(const std::string& name, const std::vector<std::string>& overloads,
                     const std::vector<std::string>& names)
      : count_(names.size()) {
    for (const std::string& overload_name : overloads) {
      Overload overload = describe_overload(name, overload_name);
      for (size_t i = 0; i < overload.inputs.size(); ++i) {
        const c10::Argument& argument = overload.op.schema().arguments()[i];
        Input& input = overload.inputs[i];
        input.position = std::ranges::find(names, argument.name()) - names.begin();
        TORCH_CHECK(input.position < count_, name, " needs the argument ", argument.name());
        // Every overload starts with the same arguments as the first.
        if (!overloads_.empty() && !argument.kwarg_only()) {
          const c10::TypeKind plain = overloads_[0].inputs[i].kind;
          if (plain == c10::TypeKind::NumberType) input.number_dtype = at::kDouble;
          if (plain == c10::TypeKind::SymIntType) input.number_dtype = at::kLong;
        }
      }
      for (size_t position = 0; position < count_; ++position) {
        if (!std::ranges::count(overload.inputs, position, &Input::position))
          overload.unused.push_back(position);
      }
      overloads_.push_back(std::move(overload));
    }
  }

  std::optional<PyObject*> try_call(PyObject* const* arguments, size_t count, PyObject* keywords) const {
    if (count != count_ || keywords) return std::nullopt;
    Stack stack;
    stack.reserve(count);
    const auto is_none = [&](size_t position) { return arguments[position] == Py_None; };
    const auto push = [&](const Input& input) {
      return push_argument(stack, input, arguments[input.position]);
    };
    for (const Overload& overload : overloads_) {
      stack.clear();
      if (std::ranges::all_of(overload.unused, is_none) && std::ranges::all_of(overload.inputs, push))
        return run_operator(overload.op, stack, /*no_result=out*/ arguments[overload.inputs.back().position]);
    }
    return std::nullopt;
  }

 private:
  size_t count_;
  std::vector<Overload> overloads_;
};

// Calls one overload as torch.ops does, with keywords and defaults.
class OverloadCaller {
 public:
  OverloadCaller(const std::string& name, const std::string& overload_name)
      : overload_(describe_overload(name, overload_name)) {
    for (const c10::Argument& argument : overload_.op.schema().arguments())
      names_.push_back(
          py::reinterpret_steal<py::object>(PyUnicode_InternFromString(argument.name().c_str())));
  }

  std::optional<PyObject*> try_call(PyObject* const* arguments, size_t count, PyObject* keywords) const {
    const auto& declarations = overload_.op.schema().arguments();
    const std::span<PyObject*> keyword_names =
        keywords ? std::span(PySequence_Fast_ITEMS(keywords), PyTuple_GET_SIZE(keywords))
                 : std::span<PyObject*>();
    Stack stack;
    stack.reserve(declarations.size());
    size_t unused_count = count + keyword_names.size();
    for (size_t i = 0; i < declarations.size(); ++i) {
      if (i < count && declarations[i].kwarg_only()) return std::nullopt;
      const size_t position =
          i < count ? i : count + (std::ranges::find(keyword_names, names_[i].ptr()) - keyword_names.begin());
      if (position < count + keyword_names.size()) {
        if (!push_argument(stack, overload_.inputs[i], arguments[position])) return std::nullopt;
        --unused_count;
      } else if (declarations[i].default_value()) {
        stack.push_back(*declarations[i].default_value());
      } else {
        return std::nullopt;
      }
    }
    if (unused_count) return std::nullopt;
    return run_operator(overload_.op, stack, Py_None);
  }

 private:
  Overload overload_;
  std::vector<py::object> names_;
};

// Wraps `caller` as a plain C function, since pybind11 would parse the arguments once more. Calls that it
// does not accept go to `fallback`, which uses torch's own parser.
template <class Caller>
py::object make_function(Caller caller, py::object fallback) {
  using State = std::pair<Caller, py::object>;
  const auto call = [](PyObject* capsule, PyObject* const* arguments, Py_ssize_t count,
                       PyObject* keywords) -> PyObject* {
    HANDLE_TH_ERRORS
    const State& state = *static_cast<const State*>(PyCapsule_GetPointer(capsule, nullptr));
    if (!has_torch_function_state()) {
      if (const auto result = state.first.try_call(arguments, count, keywords)) return *result;
    }
    return PyObject_Vectorcall(state.second.ptr(), arguments, count, keywords);
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef method{.ml_name = "dispatch",
                            .ml_meth = reinterpret_cast<PyCFunction>(+call),
                            .ml_flags = METH_FASTCALL | METH_KEYWORDS};
  const py::capsule state(new State(std::move(caller), std::move(fallback)),
                          [](void* owned) { delete static_cast<State*>(owned); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, state.ptr()));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("isa", [] { return get_current_isa().name; });
  module.def("available_isas", [] {
    std::vector<std::string> names;
    for (const Isa* isa : get_available_isas()) names.push_back(isa->name);
    return names;
  });
  module.def("set_isa", torch::wrap_pybind_function(set_isa));
  module.def("make_dispatcher", [](const std::string& name, const std::vector<std::string>& overloads,
                                   const std::vector<std::string>& names, py::object fallback) {
    return make_function(OverloadDispatcher(name, overloads, names), std::move(fallback));
  });
  module.def("make_caller", [](const std::string& name, const std::string& overload, py::object fallback) {
    return make_function(OverloadCaller(name, overload), std::move(fallback));
  });
}

}  // namespace qops
