"""What kind of layer, step or function a callee is, before its code is followed."""

import ast
import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from rope_jit._patch.find import patterns, source
from rope_jit._patch.find.findings import Traits
from rope_jit._patch.run.lazy import CASTS, STEPS
from rope_jit._patch.run.scope import JOINS


def is_linear(module: Any) -> bool:
    return any(name in getattr(module, "__dict__", ()) for name in ("in_features", "input_size"))


def has_matrix(module: Module) -> bool:
    """Tell whether a module is, or has, a layer such as a linear one."""
    inner = [x for child in module.children() for x in child.parameters() if x.dim() > 1]
    return bool(inner) or is_linear(module) or "in_channels" in vars(module)


def step_name(callee: Any, node: ast.Call) -> str | None:
    """Return which step of a lazy tensor a call of a library's function is."""
    if not node.args or any(isinstance(each, ast.Starred) for each in node.args):
        return None
    if callee is getattr(sys.modules.get("einops"), "rearrange", None):
        return None if callee is None else "rearrange"
    if callee is isinstance:
        return "isinstance"
    if any(each.arg != "dim" for each in node.keywords):
        return None
    if any(callee is each for each in JOINS):
        return "cat"
    name = patterns.called_name(node)
    return (
        name
        if name in STEPS and name not in CASTS and callee is getattr(torch, name, None)
        else None
    )


@dataclass(frozen=True)
class Outline:
    names: list[str]
    private: dict[str, source.Definition]
    traits: Traits
    joins: bool


@functools.lru_cache(maxsize=1024)
def outline_of(node: source.Definition) -> Outline:
    calls = {patterns.called_name(each) for each in ast.walk(node) if isinstance(each, ast.Call)}
    traits = Traits(patterns.has_product(node), patterns.shows_rotation(node))
    joins = any(each.__name__ in calls for each in JOINS)
    return Outline(source.bindings(node), source.private_functions(node), traits, joins)
