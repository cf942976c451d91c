#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace qops {

// The autograd kernels of the operators with a float result.

// Differentiating a float result is an error.
void run_without_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);
// `bias` gets its gradient. Differentiating with respect to any other argument is an error.
void run_with_bias_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            torch::jit::Stack* stack);
// The gradient passes unchanged to `x`.
void run_with_identity_gradient(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                torch::jit::Stack* stack);
// `input`, `bias` and `float_weight` get their gradients from the operator named "<name>_backward", which
// torch_qops/_gradients.py defines.
void run_with_layer_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                              torch::jit::Stack* stack);

}  // namespace qops
