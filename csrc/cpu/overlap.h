// Whether tensors share memory. ATen's own tests give up on tensors with gaps, such as channel slices.
#pragma once

#include <ATen/core/Tensor.h>

namespace qops {

bool has_internal_overlap(const at::Tensor& tensor);
// Whether two tensors share bytes other than element for element.
bool has_partial_overlap(const at::Tensor& a, const at::Tensor& b);

}  // namespace qops
