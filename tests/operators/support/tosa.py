"""Runs single operators through Arm's TOSA reference model.

Give it only valid graphs: it starts a debugger on itself for each one that it rejects. The `*_BLOCK_SCALED`
operators take one format; their replacements on MX tensor types take any two.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import tosa_tools
from tosa_tools import tosa_reference_model as model
from tosa_tools import tosa_serializer as serializer

from torch_qops.formats import FORMATS

from .blocks import NUMPY_DTYPES, unpack_codes

DType = serializer.DType
Op = serializer.Op
BLOCKS_OF_32 = serializer.BlockSize.BLOCK_SIZE_32
ELEMENT_TYPES = {
    "mxfp8_e4m3": DType.FP8E4M3,
    "mxfp8_e5m2": DType.FP8E5M2,
    "mxfp6_e2m3": DType.FP6E2M3,
    "mxfp6_e3m2": DType.FP6E3M2,
    "mxfp4": DType.FP4E2M1,
    "mxint8": DType.MXINT8,
}
INTEGER_TYPES = {1: DType.INT8, 2: DType.INT16, 4: DType.INT32}


class Graph:
    """The operands of one operator, added in the operator's order."""

    def __init__(self):
        self.graph = serializer.TosaSerializer("")
        self.operands = []
        self.inputs = []

    def _allocate_name(self):
        self.operands.append(f"t{len(self.operands)}")
        return self.operands[-1]

    def add_input(self, tensor, type):
        self.graph.addInputTensor(
            serializer.TosaSerializerTensor(self._allocate_name(), list(tensor.shape), type)
        )
        self.inputs.append(tensor.contiguous().numpy())

    def add_block_scaled_input(self, operand, format):
        self.add_input(unpack_codes(operand.data, format), ELEMENT_TYPES[format])
        self.add_input(operand.scale, DType.FP8UE8M0)

    def add_mx_constant(self, operand, format):
        """One tensor of an MX type. The serializer converts values, so they need their own NumPy dtypes."""
        codes = unpack_codes(operand.data, format).contiguous().numpy()
        elements = codes if format == "mxint8" else codes.view(NUMPY_DTYPES[format])
        scales = operand.scale.contiguous().numpy().view(ml_dtypes.float8_e8m0fnu)
        self.graph.addConst(list(codes.shape), _get_mx_type(format), elements, scales, self._allocate_name())

    def add_float_zero_points(self):
        for _ in range(2):
            self.graph.addConst([1], DType.FP32, np.zeros(1, np.float32), self._allocate_name())

    def add_constant(self, tensor):
        values = _view_signless(tensor).numpy()
        self.graph.addConst(list(values.shape), INTEGER_TYPES[tensor.itemsize], values, self._allocate_name())

    def add_shape(self, values):
        self.graph.addConst([len(values)], DType.SHAPE, np.array(values, np.int64), self._allocate_name())

    def add_intermediate(self, op, attribute_name, shape, type):
        """An operator whose result is the next operator's only operand."""
        name = self.graph.addIntermediate(list(shape), type).name
        self.graph.addOperator(op, self.operands, [name], _make_attribute(attribute_name, []))
        self.operands = [name]

    def add_operator(self, op, attribute_name, attribute_values, outputs):
        names = [
            self.graph.addOutput(list(shape), type, f"o{i}").name for i, (shape, type) in enumerate(outputs)
        ]
        self.graph.addOperator(op, self.operands, names, _make_attribute(attribute_name, attribute_values))

    def run(self, dtype, shape):
        (result,), status = model.run(self.graph.serialize(), self.inputs)
        assert status == model.GraphStatus.TOSA_VALID, status
        return torch.from_numpy(np.array(result).reshape(-1).view(np.uint8)).view(dtype).reshape(shape)

    def run_executable(self, outputs):
        """Returns each output's bytes. Unlike the Python binding, the executable can return MX types."""
        program = next(p for p in Path(tosa_tools.__path__[0]).rglob("tosa_reference_model") if p.is_file())
        names = [f"o{i}" for i in range(outputs)]
        description = {"tosa_file": "graph.tosa", "ifm_name": ["t0"], "ifm_file": ["t0.npy"]}
        description |= {"ofm_name": names, "ofm_file": [f"{name}.npy" for name in names]}
        with tempfile.TemporaryDirectory() as directory:
            work_directory = Path(directory)
            (work_directory / "graph.tosa").write_bytes(self.graph.serialize())
            (work_directory / "test.json").write_text(json.dumps(description))
            np.save(work_directory / "t0.npy", self.inputs[0])
            command = [program, "--test_desc", work_directory / "test.json", "--tosa_level", "NONE"]
            subprocess.run(command, check=True, timeout=120)
            return [_read_npy_payload(work_directory / f"{name}.npy") for name in names]


def _make_attribute(name, values):
    attribute = serializer.TosaSerializerAttribute()
    getattr(attribute, name)(*values)
    return attribute


def _get_mx_type(format):
    return getattr(serializer.ScaledDType, f"BS32_FP8UE8M0_{ELEMENT_TYPES[format].name}")


def _view_signless(tensor):
    """TOSA's integers have no sign: an attribute says how to read them."""
    return tensor.view(torch.int8) if tensor.dtype == torch.uint8 else tensor


def _read_npy_payload(path):
    """Skips the header, whose dtype numpy cannot parse."""
    content = path.read_bytes()
    return np.frombuffer(content, np.uint8, offset=10 + int.from_bytes(content[8:10], "little")).copy()


def cast_to_block_scaled(x, format):
    """Returns one code per element, and the scale bytes."""
    scale_shape = (*x.shape[:-1], x.shape[-1] // 32)
    graph = Graph()
    graph.add_input(x, DType.FP32)
    outputs = [(x.shape, ELEMENT_TYPES[format]), (scale_shape, DType.FP8UE8M0)]
    graph.add_operator(Op.CAST_TO_BLOCK_SCALED, "CastToBlockScaledAttribute", [BLOCKS_OF_32], outputs)
    stream, scale = graph.run_executable(len(outputs))
    code_bits = np.unpackbits(stream, bitorder="little").reshape(-1, FORMATS[format].bits)
    codes = np.packbits(code_bits, axis=1, bitorder="little")
    return torch.from_numpy(codes).reshape(x.shape), torch.from_numpy(scale).reshape(scale_shape)


def cast_from_block_scaled(operand, format):
    shape = (*operand.scale.shape[:-1], 32 * operand.scale.shape[-1])
    graph = Graph()
    graph.add_block_scaled_input(operand, format)
    graph.add_operator(
        Op.CAST_FROM_BLOCK_SCALED, "CastFromBlockScaledAttribute", [BLOCKS_OF_32], [(shape, DType.FP32)]
    )
    return graph.run(torch.float32, shape)


def conv2d_block_scaled(product, shape):
    graph = Graph()
    graph.add_block_scaled_input(product.input, product.format)
    graph.add_block_scaled_input(product.weight, product.format)
    graph.add_input(product.bias, DType.FP32)
    for values in (product.pad, product.stride, product.dilation):
        graph.add_shape(values)
    graph.add_operator(
        Op.CONV2D_BLOCK_SCALED, "Conv2dBlockScaledAttribute", [BLOCKS_OF_32], [(shape, DType.FP32)]
    )
    return graph.run(torch.float32, shape)


def matmul_t_block_scaled(product, shape):
    graph = Graph()
    graph.add_block_scaled_input(product.input, product.format)
    graph.add_block_scaled_input(product.weight, product.format)
    graph.add_operator(
        Op.MATMUL_T_BLOCK_SCALED, "MatMulTBlockScaledAttribute", [BLOCKS_OF_32], [(shape, DType.FP32)]
    )
    return graph.run(torch.float32, shape)


def cast_through_mx_type(x, format):
    """CAST from float32 to an MX type, and back."""
    graph = Graph()
    graph.add_input(x, DType.FP32)
    graph.add_intermediate(Op.CAST, "CastAttribute", x.shape, _get_mx_type(format))
    graph.add_operator(Op.CAST, "CastAttribute", [], [(x.shape, DType.FP32)])
    return graph.run(torch.float32, x.shape)


def conv2d(product, shape):
    graph = Graph()
    graph.add_mx_constant(product.input, product.format)
    graph.add_mx_constant(product.weight, product.weight_format)
    graph.add_input(product.bias, DType.FP32)
    graph.add_float_zero_points()
    local_bound = False
    attribute = [product.pad, product.stride, product.dilation, local_bound, DType.FP32]
    graph.add_operator(Op.CONV2D, "Conv2dAttribute", attribute, [(shape, DType.FP32)])
    return graph.run(torch.float32, shape)


def matmul_t(product, shape):
    graph = Graph()
    graph.add_mx_constant(product.input, product.format)
    graph.add_mx_constant(product.weight, product.weight_format)
    graph.add_float_zero_points()
    graph.add_operator(Op.MATMUL_T, "MatMulTAttribute", [], [(shape, DType.FP32)])
    return graph.run(torch.float32, shape)


def rescale(x, multiplier, shift, in_zero_point, out_zero_point, dtype, rounding_mode):
    """`multiplier` and `shift` are 1-D: one element, or one for each index of the last axis."""
    graph = Graph()
    graph.add_input(_view_signless(x), INTEGER_TYPES[x.itemsize])
    graph.add_constant(multiplier)
    graph.add_constant(shift)
    graph.add_constant(torch.tensor([in_zero_point], dtype=x.dtype))
    graph.add_constant(torch.tensor([out_zero_point], dtype=dtype))
    mode = getattr(serializer.RoundingMode, rounding_mode)
    scale32 = True
    per_channel = len(multiplier) > 1
    attribute = [scale32, mode, per_channel, x.dtype == torch.uint8, dtype == torch.uint8]
    graph.add_operator(Op.RESCALE, "RescaleAttribute", attribute, [(x.shape, INTEGER_TYPES[dtype.itemsize])])
    return graph.run(dtype, x.shape)
