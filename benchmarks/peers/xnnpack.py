"""XNNPACK, as LiteRT's delegate for a model of one operator, and LiteRT's own kernels."""

from collections.abc import Iterator

import flatbuffers
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.affine_case import BYTE_DTYPES, AffineCase, Encoding, format_dtype
from benchmarks.harness import Peer

_SCHEMA_VERSION = 3


def _make_tensor(shape: torch.Size, encoding: Encoding) -> schema.TensorT:
    tensor = schema.TensorT(
        shape=list(shape), type=getattr(schema.TensorType, format_dtype(encoding.dtype).upper())
    )
    if encoding.parameters:
        tensor.quantization = schema.QuantizationParametersT(
            scale=[encoding.scale], zeroPoint=[encoding.zero_point]
        )
    return tensor


def _build_model(case: AffineCase) -> bytes:
    tensors = [_make_tensor(x.shape, source) for x, source in zip(case.operands, case.sources, strict=True)]
    tensors.append(_make_tensor(case.operands[0].shape, case.target))
    *inputs, output = range(len(tensors))
    operator = schema.OperatorT(inputs=inputs, outputs=[output])
    code = (
        schema.BuiltinOperator.DEQUANTIZE
        if case.operator == "dequantize"
        else schema.BuiltinOperator.QUANTIZE
    )
    if case.operator == "add":
        code = schema.BuiltinOperator.ADD
        operator.builtinOptionsType = schema.BuiltinOptions.AddOptions
        operator.builtinOptions = schema.AddOptionsT()
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=inputs, outputs=[output], operators=[operator])],
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _make_peer(case: AffineCase, resolver: OpResolverType) -> Peer:
    interpreter = Interpreter(
        model_content=_build_model(case),
        num_threads=torch.get_num_threads(),
        experimental_op_resolver_type=resolver,
    )
    interpreter.allocate_tensors()
    for index, x in enumerate(case.operands):
        interpreter.set_tensor(index, x.numpy())
    if any(operator["op_name"] == "DELEGATE" for operator in interpreter._get_ops_details()):
        name = "XNNPACK"
    else:
        name = "LiteRT reference" if resolver == OpResolverType.BUILTIN_REF else "LiteRT"
    return Peer(
        name,
        interpreter.invoke,
        convert_output=lambda _: torch.from_numpy(interpreter.get_tensor(len(case.operands))),
        has_own_threads=True,
    )


def make_peers(case: AffineCase) -> Iterator[Peer]:
    """Yields XNNPACK, or LiteRT's own kernels if XNNPACK lacks the case or its `compute` is "litert"."""
    is_dense = all(x.is_contiguous() for x in case.operands)
    has_supported_dtypes = {case.sources[0].dtype, case.target.dtype} <= {torch.float32, *BYTE_DTYPES}
    if case.axis is not None or not is_dense or not has_supported_dtypes:
        return
    if case.compute == "litert":
        yield _make_peer(case, OpResolverType.BUILTIN_REF)
        yield _make_peer(case, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    else:
        yield _make_peer(case, OpResolverType.AUTO)
