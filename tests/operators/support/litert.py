"""Runs single operators in LiteRT: its reference kernels, its optimized kernels or its XNNPACK delegate."""

from typing import NamedTuple

import flatbuffers
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

RESOLVERS = {
    "reference": OpResolverType.BUILTIN_REF,
    "optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}


class Operand(NamedTuple):
    values: torch.Tensor
    scale: float | torch.Tensor = 0.0
    zero_point: int = 0
    axis: int = 0


def _make_tensor(operand, buffer_index=0):
    scales = torch.as_tensor(operand.scale, dtype=torch.float32).flatten().tolist()
    quantization = schema.QuantizationParametersT(
        scale=scales, zeroPoint=[operand.zero_point] * len(scales), quantizedDimension=operand.axis
    )
    dtype = getattr(schema.TensorType, str(operand.values.dtype).removeprefix("torch.").upper())
    shape = list(operand.values.shape)
    return schema.TensorT(shape=shape, type=dtype, buffer=buffer_index, quantization=quantization)


class Model:
    """A model of one operator, whose operands are `inputs` and then `constants`."""

    def __init__(self, operator, inputs, out_scale, out_zero_point, dtype, *, constants=(), options=None):
        """`options` is the name of a table in LiteRT's schema, and its fields."""
        self.inputs = inputs
        # LiteRT infers the output's sizes.
        output = Operand(torch.empty([1] * inputs[0].values.dim(), dtype=dtype), out_scale, out_zero_point)
        tensors = [_make_tensor(operand) for operand in inputs]
        tensors += [_make_tensor(operand, index) for index, operand in enumerate(constants, start=1)]
        tensors.append(_make_tensor(output))
        *operand_indices, self.output_index = range(len(tensors))
        node = schema.OperatorT(inputs=operand_indices, outputs=[self.output_index])
        if options is not None:
            table_name, fields = options
            node.builtinOptionsType = getattr(schema.BuiltinOptions, table_name)
            node.builtinOptions = getattr(schema, f"{table_name}T")(**fields)
        graph = schema.SubGraphT(
            tensors=tensors, inputs=operand_indices[: len(inputs)], outputs=node.outputs, operators=[node]
        )
        code = getattr(schema.BuiltinOperator, operator)
        constant_bytes = [operand.values.flatten().view(torch.uint8).numpy() for operand in constants]
        model = schema.ModelT(
            version=3,
            operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
            subgraphs=[graph],
            buffers=[schema.BufferT(), *(schema.BufferT(data=data) for data in constant_bytes)],
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        self.content = bytes(builder.Output())

    def _make_interpreter(self, kernels):
        interpreter = Interpreter(
            model_content=self.content, num_threads=1, experimental_op_resolver_type=RESOLVERS[kernels]
        )
        interpreter.allocate_tensors()
        return interpreter

    def is_accepted_by_xnnpack(self):
        return _has_delegate(self._make_interpreter("xnnpack"))

    def run(self, kernels):
        interpreter = self._make_interpreter(kernels)
        assert _has_delegate(interpreter) == (kernels == "xnnpack")
        for index, operand in enumerate(self.inputs):
            interpreter.set_tensor(index, operand.values.contiguous().numpy())
        interpreter.invoke()
        return torch.from_numpy(interpreter.get_tensor(self.output_index))


def _has_delegate(interpreter):
    return any(operator["op_name"] == "DELEGATE" for operator in interpreter._get_ops_details())
