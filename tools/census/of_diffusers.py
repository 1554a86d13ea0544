"""Tiny random models of the transformer classes of diffusers that apply a rotary embedding."""

import inspect
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from census.case import Case, calling, randomised, require_tiny
from census.diffusers_recipes import RECIPES, Recipe
from census.diffusers_sizes import SIZES, Inputs, usual_inputs

ROTATION = re.compile(r"rotary|(?<![a-z])rope", re.IGNORECASE)
MODEL_CLASS = re.compile(r"^class (\w+)\([^)]*\bModelMixin\b", re.MULTILINE)


def names() -> list[str]:
    """The model classes whose source file speaks of a rotary embedding."""
    folder = Path(find_spec("diffusers").origin).parent / "models" / "transformers"
    sources = (path.read_text(encoding="utf-8") for path in folder.glob("*.py"))
    return sorted(
        name for text in sources if ROTATION.search(text) for name in MODEL_CLASS.findall(text)
    )


def class_of(name: str) -> type:
    from diffusers.models import transformers

    return getattr(transformers, name)


def recipe_of(name: str) -> Recipe:
    """A class without a recipe is tried as a video model."""
    return RECIPES.get(re.sub(r"(Transformer(\dD)?)?(Model)?$", "", name), Recipe())


def small_settings(name: str) -> dict[str, Any]:
    accepted = inspect.signature(class_of(name).__init__).parameters
    return {key: size for key, size in SIZES.items() if key in accepted} | recipe_of(name).config


def case(name: str, config: dict[str, Any], more: Callable[[nn.Module], Inputs]) -> Case:
    """The class `name` with these arguments, and `more` inputs than the usual ones."""
    model_class = class_of(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with torch.device("meta"):
            require_tiny(model_class(**config))
        model = randomised(model_class(**config)).requires_grad_(recipe_of(name).differentiable)
        taken = inspect.signature(model.forward).parameters
        inputs = {key: value for key, value in usual_inputs().items() if key in taken}
        return calling(model, inputs | more(model))


def build(name: str) -> list[Case]:
    """The one case of the class `name`."""
    return [case(name, small_settings(name), recipe_of(name).inputs)]
