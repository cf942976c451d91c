"""GPTQ (Frantar et al., 2022): rounds a weight so as to minimize the error of the layer's output.

For inputs X with Hessian H = X^T X, a row w rounded to q has the squared output error (w - q) H (w - q)^T.
With H = R R^T and R upper triangular, that is |(w - q) R|^2, whose term j depends only on columns 0 to j.
So the columns are rounded in order, each to the value that minimizes its own term. This gives GPTQ's
result without inverting H.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_qops.block_scaled import cast_from_block_scaled
from torch_qops.formats import NAN_SCALE, WEIGHT_FORMATS, Format
from torch_qops.mx._hessians import Hessian
from torch_qops.mx._tensor import MXTensor

_RELATIVE_DAMPING = 0.2
"""Each diagonal entry grows by this fraction, since a small sample overstates how correlated inputs are.
That also makes the Hessian well conditioned after scaling by its diagonal, so float32 can factorize it."""

_MEAN_DAMPING = 0.01
"""This fraction of the mean diagonal is also added, for the inputs that were always zero."""

_SCALE_OFFSETS = {
    torch.float8_e8m0fnu: (0, -1, 1),
    torch.float8_e4m3fn: (0, -1, 1, -2, 2, 3, 4, 5, 6),
}
"""The scale bytes to search, relative to that of rounding to nearest. The first wins a tie."""

_SCALE_BYTE_RANGES = {
    torch.float8_e8m0fnu: (1, NAN_SCALE - 1),
    torch.float8_e4m3fn: (0x08, 0x7E),
}
"""The normal, finite scales. A subnormal one would be a division by zero if subnormals are flushed."""

_COLUMN_TILE_SIZE = 128
"""Columns that receive the errors of all earlier tiles through one matrix product."""


class _Codebook:
    """The finite element values of a format in ascending order, with their codes, and its scales."""

    def __init__(self, format: Format, tensor_scale: Tensor | None) -> None:
        self.format = format
        self.tensor_scale = tensor_scale
        codes = torch.arange(2**format.bits, dtype=torch.uint8)
        blocks = self.pack_codes(codes[:, None].expand(-1, format.block_size))
        unit_scales = torch.ones_like(blocks[:, :1], dtype=torch.float32).to(format.scale_dtype)
        values = cast_from_block_scaled(blocks, unit_scales, format.name)[:, 0]
        # The casts never write NaN, infinity or mxint8's -128. Negative zero is a duplicate.
        is_valid = (values.abs() <= format.largest) & ((values != 0) | (codes == 0))
        self.values, order = values[is_valid].sort()
        self.codes = codes[is_valid][order]
        self.midpoints = (self.values[:-1] + self.values[1:]) / 2

    def find_nearest(self, elements: Tensor) -> Tensor:
        """Indices into `values` and `codes`. Elements out of range saturate."""
        return torch.bucketize(elements, self.midpoints)

    def decode_scales(self, scale: Tensor) -> Tensor:
        values = scale.view(self.format.scale_dtype).float()
        return values if self.tensor_scale is None else values * self.tensor_scale

    def pack_codes(self, codes: Tensor) -> Tensor:
        if self.format.elements_per_byte == 1:
            return codes.contiguous()
        return codes[..., ::2] | codes[..., 1::2] << self.format.bits


def round_outputs(
    weight: Tensor, result: MXTensor, outputs: slice, hessian: Hessian, trainable: bool
) -> bool:
    """Overwrites `outputs` of `result`. False if `hessian` underflows, or it or `weight` is not finite.

    Args:
        weight: [outputs, channels, *kernel].
        result: `weight` rounded to nearest. Its tensor scale stays.
        hessian: Of the inputs of `outputs`.
        trainable: Whether the values will be cast again, which must then select the same scales.
    """
    weight = weight[outputs]
    diagonal = hessian.matrix.diagonal()
    mean_diagonal = diagonal.double().mean()
    if not (torch.finfo(diagonal.dtype).tiny < mean_diagonal < torch.inf and weight.isfinite().all()):
        return False
    # Activation order: the largest inputs come first, so that the most columns remain to compensate.
    order = diagonal.argsort(descending=True, stable=True)
    inverse_order = order.argsort()
    feedback, importance = _factorize_hessian(hessian, mean_diagonal, order)

    format = WEIGHT_FORMATS[result.format]
    codebook = _Codebook(format, result.tensor_scale)
    rows = weight.detach().float().movedim(1, -1)
    channel_count = rows.shape[-1]
    padding = 0, -channel_count % format.block_size
    blocks, block_importance = (
        F.pad(tensor, padding).unflatten(-1, (-1, format.block_size)).contiguous()
        for tensor in (rows, importance[inverse_order].view(rows.shape[1:]))
    )
    # Values stay representable under another power-of-two scale, but not under another e4m3 scale.
    keeps_scales = trainable and format.has_tensor_scale
    if not keeps_scales:
        result.scale[outputs] = _search_scales(blocks, block_importance, result.scale[outputs], codebook)
    scales = codebook.decode_scales(result.scale[outputs])[..., None].expand_as(blocks)

    def gather_columns(tensor: Tensor) -> Tensor:
        return tensor.flatten(-2)[..., :channel_count].flatten(1).T[order].contiguous()

    columns = gather_columns(blocks)
    targets = gather_columns(_saturate_block_maxima(blocks, scales, codebook)) if keeps_scales else columns
    codes = _round_columns(columns, targets, gather_columns(scales), feedback, codebook)[inverse_order]
    result.data[outputs] = codebook.pack_codes(F.pad(codes.T.reshape(rows.shape), padding))
    return True


def _saturate_block_maxima(blocks: Tensor, scales: Tensor, codebook: _Codebook) -> Tensor:
    """Makes each element that determines its block's scale infinite, so that it rounds to the maximum."""
    magnitudes = blocks.abs()
    is_maximum = magnitudes == magnitudes.amax(-1, keepdim=True)
    # A block whose scale is clamped to the minimum may have no element that large.
    return torch.where(
        is_maximum & (magnitudes > scales * codebook.midpoints[-1]), blocks * torch.inf, blocks
    )


def _factorize_hessian(hessian: Hessian, mean_diagonal: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Damps and factorizes the Hessian, with its columns permuted by `order`.

    Returns:
        feedback: Entry [j, i] is R[i, j] / R[j, j], the multiple of column i's error to add to column j.
        importance: Entry j is R[j, j]^2, the cost of column j's squared error after compensation.
    """
    # The lower Cholesky factor in reverse order is the upper factor R in forward order.
    reverse_order = order.flip(0)
    matrix = hessian.matrix[reverse_order[:, None], reverse_order].div_(mean_diagonal)
    # A sample with few rows per column underestimates the small eigenvalues, into whose directions the errors
    # move. The median measures the typical input, whereas outlier channels can dominate the mean.
    sample_damping = matrix.diagonal().median() * len(matrix) / hessian.row_count
    matrix.diagonal().mul_(1 + _RELATIVE_DAMPING).add_(_MEAN_DAMPING + sample_damping)
    matrix = torch.linalg.cholesky(matrix).T.flip(0, 1).contiguous()
    diagonal = matrix.diagonal().clone()
    return matrix.div_(diagonal[:, None]), diagonal.square()


def _search_scales(blocks: Tensor, importance: Tensor, initial_scale: Tensor, codebook: _Codebook) -> Tensor:
    """For each block, the scale byte with the least squared rounding error, weighted by `importance`."""
    dtype = codebook.format.scale_dtype
    candidates = torch.stack([initial_scale.int() + offset for offset in _SCALE_OFFSETS[dtype]], -1)
    candidates = candidates.clamp(*_SCALE_BYTE_RANGES[dtype]).to(torch.uint8)
    errors = []
    for scale in codebook.decode_scales(candidates).split(1, -1):
        rounded = codebook.values.take(codebook.find_nearest(blocks / scale)).mul_(scale)
        errors.append(rounded.sub_(blocks).square_().mul_(importance).sum(-1))
    return candidates.gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True)).squeeze(-1)


def _round_columns(
    columns: Tensor, targets: Tensor, scales: Tensor, feedback: Tensor, codebook: _Codebook
) -> Tensor:
    """The codes of `targets`, with errors measured from `columns`. These are all [inputs, outputs]."""
    codes = torch.empty_like(columns, dtype=torch.uint8)
    errors = torch.empty_like(columns)
    for start in range(0, len(columns), _COLUMN_TILE_SIZE):
        tile = slice(start, start + _COLUMN_TILE_SIZE)
        compensated = torch.addmm(targets[tile], feedback[tile, :start], errors[:start])
        for index, target in enumerate(compensated, start):
            target.addmv_(errors[start:index].T, feedback[index, start:index])
            scale = scales[index]
            nearest = codebook.find_nearest(target.div_(scale))
            torch.take(codebook.codes, nearest, out=codes[index])
            torch.addcmul(columns[index], codebook.values.take(nearest), scale, value=-1, out=errors[index])
    return codes
