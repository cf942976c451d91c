"""The inference runtimes that are installed. Neither has a build for every supported Python version."""

import warnings
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec

from benchmarks.affine_case import AffineCase
from benchmarks.harness import Peer


def _import_peer_factory(name: str, package: str) -> Callable[[AffineCase], Iterable[Peer]]:
    if find_spec(package) is None:
        warnings.warn(f"{package} is not installed, so the {name} peer is skipped", stacklevel=2)
        return lambda case: ()
    return import_module(f"benchmarks.peers.{name}").make_peers


make_xnnpack_peers = _import_peer_factory("xnnpack", "ai_edge_litert")
make_onnx_runtime_peers = _import_peer_factory("onnx_runtime", "onnxruntime")
