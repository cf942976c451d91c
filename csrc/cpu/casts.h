#pragma once

#include "cpu/block_checks.h"
#include "kernels/formats/cast_kernels.h"

namespace qops {

inline constexpr ScalarType kCastDtypes[] = {at::kFloat, at::kBFloat16, at::kHalf};

// The arguments `format`, `scale_rule` and `tensor_scale`.
struct CastOptions {
  Format format;
  ScaleRule rule;
  double tensor_scale;
};
CastOptions check_cast_options(const Call& call);

// The casts, for arguments that are already checked. The last axis holds whole blocks.
std::pair<Tensor, Tensor> encode_tensor(const Tensor& x, const CastOptions& options);
Tensor decode_tensor(const BlockOperand& operand, ScalarType dtype);

}  // namespace qops
