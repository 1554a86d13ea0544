"""Tiny random models of the folders of transformers that apply a rotary embedding."""

import inspect
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from census.case import Case, calling, randomised, require_tiny
from census.shrink import shrunk
from census.towers import rotates, towers
from census.transformers_recipes import RECIPES, Recipe, usual_inputs


def names() -> list[str]:
    """The model folders whose source calls a rotary function."""
    return sorted({path.parent.name for path in _files("*") if rotates(path.read_text("utf-8"))})


@dataclass
class Tower:
    """A model class that rotates."""

    module: ModuleType
    name: str
    recipe: Recipe

    @property
    def config_class(self) -> type:
        if self.recipe.config_class is None:
            return _config_class(getattr(self.module, self.name))
        configs = import_module(self.module.__name__.replace(".modeling_", ".configuration_"))
        return getattr(configs, self.recipe.config_class)

    def case(self, config: Any) -> Case:
        instead = self.recipe.instead
        make = partial(instead, self.module) if instead else getattr(self.module, self.name)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            with torch.device("meta"):
                require_tiny(make(config))
            model = randomised(make(config))
            return calling(model, (self.recipe.inputs or usual_inputs)(model))


def towers_in(name: str) -> list[Tower]:
    """The towers of the folder `name` that rotate."""
    found = []
    for path in _files(name):
        module = import_module(f"transformers.models.{name}.{path.stem}")
        for tower in towers(path.read_text("utf-8")):
            recipe = RECIPES.get(tower, Recipe())
            if recipe is not None:
                found.append(Tower(module, tower, recipe))
    if not found:
        raise ValueError(f"no model in the folder {name} rotates")
    return found


def build(name: str) -> list[Case]:
    """One case for each tower of the folder `name` that rotates."""
    return [each.case(shrunk(each.config_class, each.recipe.config)) for each in towers_in(name)]


def _files(folder: str) -> list[Path]:
    models = Path(find_spec("transformers").origin).parent / "models"
    return sorted(models.glob(f"{folder}/modeling_*.py"))


def _config_class(model_class: type) -> type:
    """A tower may inherit the whole model's `config_class`; its constructor names its own."""
    annotation = inspect.signature(model_class.__init__).parameters["config"].annotation
    return annotation if hasattr(annotation, "sub_configs") else model_class.config_class
