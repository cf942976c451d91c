"""The choices that fix a layer's arithmetic."""

from collections.abc import Collection
from typing import NamedTuple

from torch_qops.formats import FORMATS, SCALE_RULES, WEIGHT_FORMATS

DEFAULT_SCALE_RULE = "tosa"


class Recipe(NamedTuple):
    weights: str
    activations: str
    scale_rule: str


def make_recipe(weights: str, activations: str | None, scale_rule: str | None) -> Recipe:
    """Fills in the defaults and checks each name."""
    weights = check_choice("weights", weights, WEIGHT_FORMATS)
    if activations is None:
        activations = weights if weights in FORMATS else "mxint8"
    return Recipe(
        weights,
        check_activations("activations", activations),
        check_choice("scale_rule", DEFAULT_SCALE_RULE if scale_rule is None else scale_rule, SCALE_RULES),
    )


def check_activations(argument: str, value: str) -> str:
    if isinstance(value, str) and value in WEIGHT_FORMATS and value not in FORMATS:
        raise ValueError(
            f"expected {argument} to be one of {', '.join(FORMATS)}, got {value!r}, which is for weights only"
        )
    return check_choice(argument, value, FORMATS)


def check_choice(argument: str, value: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"expected {argument} to be one of {', '.join(choices)}, got {value!r}")
    return str(value)
