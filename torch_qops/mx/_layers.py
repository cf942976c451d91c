"""The MX layers. A float layer becomes one by changing its class, so its hooks and attributes stay."""

import copy
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from torch_qops._libraries import import_hf_if_needed, is_transformers_conv1d
from torch_qops.layer_ops import reverse_pad_axes
from torch_qops.mx import _header, _products
from torch_qops.mx._read_only import WRITE_ERROR
from torch_qops.mx._recipe import DEFAULT_SCALE_RULE, Recipe, make_recipe
from torch_qops.mx._storage import SUFFIXES, StoredWeight, encode_weight
from torch_qops.mx._weight import MXWeight

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


class Layer(nn.Module):
    """Holds each weight as MX bytes or, if `trainable`, as a float parameter that is cast on every call.

    Every MX layer also derives from its float class. A frozen layer's weight reads as an `MXWeight`. So does
    a trainable one's, if the float class's own `forward` runs and has to reach the kernels through it.
    """

    _float_type: ClassVar[type[nn.Module]]
    _has_own_forward = True
    _is_transposed: ClassVar[bool] = False

    recipe: Recipe
    trainable: bool
    _channels: dict[str, int]
    """The name of each weight, with its unpadded number of inputs per group."""
    _channels_last: bool
    _header_shape: tuple[int, ...]

    def __init__(
        self,
        layer: nn.Module,
        weights: str,
        activations: str | None = None,
        *,
        scale_rule: str = DEFAULT_SCALE_RULE,
        trainable: bool = False,
    ) -> None:
        """Replaces `layer`, sharing its bias and, if `trainable`, its weight."""
        if not isinstance(layer, self._float_type) or layer._parameters.get("weight") is None:
            raise TypeError(
                f"expected layer to be an nn.{self._float_type.__name__} with a float weight, got {layer!r}"
            )
        recipe = make_recipe(weights, activations, scale_rule)
        vars(self).update(copy_attributes(layer))
        convert_layer(self, recipe, trainable)

    def __getattr__(self, name: str) -> Any:
        """Not a property, which would keep pruning and the like from replacing a trainable weight."""
        if name == "_channels" or name not in self._channels or (self.trainable and self._has_own_forward):
            return super().__getattr__(name)
        dtype = self._get_header().dtype
        transposed = self._is_transposed
        settings = self._channels[name], dtype, transposed, self._channels_last, *self.recipe
        if not self.trainable:
            buffers: dict[str, Any] = self._buffers
            tensor_scale = buffers.get(name + "_tensor_scale")
            return MXWeight(buffers[name + "_data"], buffers[name + "_scale"], settings, tensor_scale)
        weight: Any = super().__getattr__(name)
        args = weight.t() if transposed else weight, None, settings
        return handle_torch_function(MXWeight, args, *args) if isinstance(weight, Proxy) else MXWeight(*args)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_channels", ()) and not self.trainable:
            raise AttributeError(f"cannot assign to {name}: {WRITE_ERROR}")
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A generated class cannot be pickled by name. A user's subclass of an MX layer can."""
        float_type: Any = self._float_type
        if type(self) is not _get_layer_type(float_type):
            return super().__reduce_ex__(protocol)
        return allocate_layer, (float_type,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_channels" not in state:
            from torch_qops.mx.v1 import upgrade_layer_state  # It imports this module.

            upgrade_layer_state(state)
        super().__setstate__(state)
        import_hf_if_needed()

    def extra_repr(self) -> str:
        """Not the float class's, which Dynamo cannot trace when vmap asks for a module's name."""
        names = [*getattr(self, "__constants__", ()), "trainable"]
        settings = {name: getattr(self, name) for name in names if name in self.__dict__}
        return ", ".join([f"{name}={value}" for name, value in (settings | self.recipe._asdict()).items()])

    def _get_operands(self) -> _products.Operands:
        header = self._get_header()
        # `functional_call` replaces tensors without comparing shapes.
        if header.shape != (shape := self._header_shape):
            raise RuntimeError(_header.describe_mismatch(_header.NAME, shape, header.shape))
        if header.requires_grad and torch.is_grad_enabled():  # Its only parameter; nothing would be trained.
            raise RuntimeError(
                "cannot train a frozen layer: exclude it with overrides, or pass trainable=True"
            )
        if self.trainable:
            weight = self._get_float_weight()
            return _products.cast_weight(weight.t() if self._is_transposed else weight, self.recipe)
        # `recipe` and `_channels` have the same values, but would add seven guards to each compiled layer.
        recipe = _header.RECIPES[shape[2:5]]
        channels = shape[5]
        buffers: dict[str, Any] = self._buffers
        tensor_scale = buffers.get("weight_tensor_scale")
        return buffers["weight_data"], buffers["weight_scale"], tensor_scale, None, channels, recipe

    def _get_float_weight(self) -> Any:
        # Through `Module.__getattr__`, or torch.fx would store values computed from it as constants.
        return super().__getattr__("weight") if "weight" in self._parameters else self.weight

    def _get_header(self) -> Any:
        # The dictionaries are read directly because `Module.__getattr__` costs a microsecond a name.
        return (self._buffers if _header.NAME in self._buffers else self._parameters)[_header.NAME]

    def _get_parameter(self, name: str) -> Any:
        """Pruning moves a parameter to a plain attribute."""
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stored weights follow a change of device, but not `type(dtype)` or `to(memory_format)`."""
        names = [name + suffix for name in self._channels for suffix in SUFFIXES]
        stored = {id(self._buffers.get(name)) for name in names}

        def apply_keeping_bytes(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if id(tensor) in stored and (result.dtype != tensor.dtype or not result.is_contiguous()):
                return tensor.to(result.device)
            return result

        if isinstance(self, nn.Conv2d):
            probe = self._get_header().new_empty(1, 2, 2, 2)
            self._channels_last = _products.is_channels_last(
                fn(probe.movedim(-1, 1) if self._channels_last else probe)
            )
        return super()._apply(apply_keeping_bytes, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _header.prepare_layer_state(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


class Linear(Layer, nn.Linear):
    """An `nn.Linear` in MX arithmetic: `Linear(layer, weights, activations=None, ...)`."""

    _float_type = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        return _products.run_linear(input, self._get_operands(), self._get_parameter("bias"))


class Embedding(Layer, nn.Embedding):
    """An `nn.Embedding` whose rows are stored in an MX format: `Embedding(layer, weights, ...)`."""

    _float_type = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        if not self.trainable:
            return _products.look_up_rows(input, self._get_operands(), self._get_header().dtype)
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        weight = self._get_float_weight()
        return _products.round_rows(F.embedding(input, weight, *options), weight, self.recipe)


class _Conv(Layer, nn.modules.conv._ConvNd):
    def __setattr__(self, name: str, value: Any) -> None:
        """Keeps the geometry ready for `forward`, also when stride or dilation is edited later."""
        super().__setattr__(name, value)
        if name in ("recipe", "kernel_size", "stride", "padding", "dilation", "groups"):
            # A plain tuple, so that pickles name no private class.
            self._geometry = tuple(
                _products.make_geometry(
                    self.kernel_size, self.stride, self.padding, self.dilation, self.groups
                )
            )

    def forward(self, input: Tensor) -> Tensor:
        geometry: Any = self._geometry
        if self.padding_mode != "zeros":
            pad, *others = geometry
            input = F.pad(input, reverse_pad_axes(pad), self.padding_mode)
            geometry = (0,) * len(pad), *others
        return _products.run_conv(
            input, self._get_operands(), self._get_parameter("bias"), geometry, self._channels_last
        )


class Conv1d(_Conv, nn.Conv1d):
    """An `nn.Conv1d` in MX arithmetic: `Conv1d(layer, weights, activations=None, ...)`."""

    _float_type = nn.Conv1d


class Conv2d(_Conv, nn.Conv2d):
    """An `nn.Conv2d` in MX arithmetic: `Conv2d(layer, weights, activations=None, ...)`."""

    _float_type = nn.Conv2d


_LAYER_TYPES = Linear, Embedding, Conv1d, Conv2d
_FLOAT_TYPES = tuple(layer_type._float_type for layer_type in _LAYER_TYPES)


def _run_conv1d_layer(self: Layer, x: Tensor) -> Tensor:
    """The `forward` of transformers' `Conv1D`. Going through `MXWeight` would add 30 us."""
    return _products.run_linear(x, self._get_operands(), self._get_parameter("bias"))


@cache
def _get_layer_type(float_type: Any) -> type[Layer]:
    base = next((type_ for type_ in _LAYER_TYPES if issubclass(float_type, type_._float_type)), None)
    if base and float_type is base._float_type:
        return base
    # The name and module stay, because libraries match classes by name, and torch.fx decides by module
    # whether to trace into one.
    namespace = {"_float_type": float_type, "_has_own_forward": False, "__module__": float_type.__module__}
    namespace["_is_transposed"] = _is_conv1d_subclass(float_type)
    if is_transformers_conv1d(float_type):
        namespace.update(forward=_run_conv1d_layer, _has_own_forward=True)
    # A subclass comes first, so that its `super().forward` is ours.
    bases = (float_type, base) if base else (Layer, float_type)
    return type(float_type)(float_type.__name__, bases, namespace)


def allocate_layer(float_type: Any) -> Layer:
    """An uninitialized MX layer for this float class. Pickles of MX layers call this."""
    return object.__new__(_get_layer_type(float_type))


def _is_conv1d_subclass(module_type: type) -> bool:
    return any(map(is_transformers_conv1d, module_type.__mro__))


def get_float_weights(module: nn.Module) -> dict[str, Tensor]:
    """The float parameters that converting `module` would cast. Empty if its class has no MX form."""
    if isinstance(module, nn.MultiheadAttention):
        names: tuple[str, ...] = _ATTENTION_WEIGHTS
    elif isinstance(module, _FLOAT_TYPES) or _is_conv1d_subclass(type(module)):
        names = ("weight",)
    else:
        return {}
    return {name: weight for name in names if (weight := module._parameters.get(name)) is not None}


def orient_weight(module: nn.Module, weight: Tensor) -> Tensor:
    """`weight` as [outputs, channels, *kernel]."""
    return weight.t() if _is_conv1d_subclass(type(module)) else weight


def get_channel_count(module: nn.Module, weight: Tensor) -> int:
    return orient_weight(module, weight).shape[1]


def find_layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Each MX layer with the prefix of its state dict keys. A shared layer appears once per name."""
    for name, module in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(module, Layer):
            yield f"{name}." if name else "", module


def copy_attributes(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, with its own dictionaries of parameters, buffers, children and hooks."""
    return {
        name: copy.copy(value) if isinstance(value, (dict, set)) else value
        for name, value in vars(module).items()
    }


def convert_layer(
    module: Any,
    recipe: Recipe,
    trainable: bool,
    encode: Callable[[Tensor, Recipe], StoredWeight] = encode_weight,
) -> None:
    """Makes a float or trainable layer an MX layer, in place."""
    weights = get_float_weights(module)
    first = next(iter(weights.values()))
    channels = {name: get_channel_count(module, weight) for name, weight in weights.items()}
    if not trainable:
        for name, weight in weights.items():
            module._buffers.update(encode(orient_weight(module, weight), recipe).to_buffers(name))
            del module._parameters[name]
    header = _header.make_header(recipe, channels.values(), first)
    _header.store_header(header, module._parameters, module._buffers)
    vars(module).update(
        _channels=channels,
        _channels_last=_products.is_channels_last(first),
        _header_shape=tuple(header.shape),
        trainable=trainable,
    )
    if not isinstance(module, Layer):
        module.__class__ = _get_layer_type(module.__class__)
    if "forward" in vars(module):  # A wrapper, such as accelerate's, calls the float class's method.
        module._has_own_forward = False
    module.recipe = recipe
    import_hf_if_needed()
