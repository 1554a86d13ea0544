"""What a rotation or a norm usually looks like in source code. Only a proof lets one be taken."""

import ast
import re
from collections.abc import Iterable, Iterator

_NAME = re.compile(r"apply.*(rotary|(?<![a-z])rope)|(rotary|rope).*apply", re.IGNORECASE)
_NORM = re.compile(r"norm|sqrt", re.IGNORECASE)
_PRODUCTS = ("mul", "matmul", "bmm", "einsum", "addcmul")
_CASTS = ("float", "double", "to", "type_as")


def named_like_rotation(name: str) -> bool:
    """Tell whether a function's name says that it applies a rotary embedding."""
    return _NAME.search(name) is not None


def has_product(tree: ast.AST) -> bool:
    """Tell whether the code multiplies."""
    return any(
        isinstance(each, ast.Mult | ast.MatMult)
        or getattr(each, "attr", "").strip("_") in _PRODUCTS
        for each in ast.walk(tree)
    )


def resembles_norm(names: Iterable[str]) -> bool:
    """Tell whether code with these names should be reported, if it stands beside a rotation."""
    return any(_NORM.search(name) for name in names)


def called_name(node: ast.Call) -> str:
    """Return the last word of what is called."""
    return getattr(node.func, "attr", getattr(node.func, "id", ""))


def is_cast(node: ast.AST) -> bool:
    """Tell whether this is `x.to(y)` or `x.type_as(y)`, which take only a type from `y`."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    one = len(node.args) == 1 and isinstance(node.args[0], ast.Name)
    return one and not node.keywords and node.func.attr in ("to", "type_as")


def products(node: ast.AST) -> list[tuple[ast.expr, ast.expr]] | None:
    """Return the factors of `a * b + c * d` or `a * b - c * d`."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)):
        return None
    terms = [node.left, node.right]
    found = [(t.left, t.right) for t in terms if isinstance(t, ast.BinOp) and _is_product(t)]
    return found if len(found) == 2 else None


def _is_product(node: ast.BinOp) -> bool:
    return isinstance(node.op, ast.Mult)


def names(node: ast.AST) -> set[str]:
    """Return the variables that `node` mentions."""
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def rotated_variable(node: ast.AST) -> str | None:
    """Return `x` for an expression like `x * cos + turn(x) * sin`."""
    terms = products(node)
    for term, other in (terms, terms[::-1]) if terms else ():
        for factor in term:
            while isinstance(factor, ast.Call) and called_name(factor) in _CASTS:
                factor = getattr(factor.func, "value", factor.func)
            turned = [each for each in other if isinstance(each, ast.Call)]
            if isinstance(factor, ast.Name) and any(factor.id in names(each) for each in turned):
                return factor.id
    return None


def shows_rotation(tree: ast.AST) -> bool:
    """Tell whether the code has one of the usual ways to write a rotation of pairs."""
    nodes = list(ast.walk(tree))
    calls = [each for each in nodes if isinstance(each, ast.Call)]
    if {"view_as_complex", "view_as_real"} <= {called_name(call) for call in calls}:
        return True
    return any(map(_swaps_and_negates, calls)) or any(_mixes_pairs(nodes))


def _swaps_and_negates(call: ast.Call) -> bool:
    parts = getattr(call.args[0], "elts", ()) if call.args else ()
    negated = [p for p in parts if isinstance(p, ast.UnaryOp) and isinstance(p.op, ast.USub)]
    return called_name(call) in ("cat", "stack") and len(parts) == 2 and len(negated) == 1


def _mixes_pairs(nodes: list[ast.AST]) -> Iterator[bool]:
    seen: dict[frozenset[str], int] = {}
    for node in nodes:
        if isinstance(node, ast.BinOp) and (terms := products(node)):
            signed = [ast.unparse(factor) for term in terms for factor in term]
            factors = [each.removeprefix("-") for each in signed]
            sign = (isinstance(node.op, ast.Sub) + sum(each[0] == "-" for each in signed)) % 2
            # The sum and the difference of the same four, or the two columns of a matrix.
            yield len(set(factors)) == 4 and seen.setdefault(frozenset(factors), sign) != sign
            yield [factor[-8:] for factor in factors] == ["[..., 0]"] * 2 + ["[..., 1]"] * 2
