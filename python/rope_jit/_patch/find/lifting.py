"""Making a function of a rotation that is written inside another function, to give it a site."""

import ast
import copy
from types import FunctionType

from rope_jit._patch.find import patterns, source
from rope_jit._patch.find.findings import Lifted
from rope_jit._patch.find.source import Definition


def lift_function(node: Definition, outer: Definition, like: FunctionType) -> Lifted | None:
    """Return an inner function of `outer`, with keywords for the variables that it shares."""
    if not all(isinstance(each, ast.Constant) for each in _defaults(node)):
        return None
    if any(isinstance(each, ast.Nonlocal) for each in ast.walk(outer)):
        return None
    lifted, private = copy.deepcopy(node), source.private_functions(outer)
    while True:
        free = (patterns.names(lifted) - set(source.bindings(lifted))) & set(source.bindings(outer))
        helpers = sorted(free & private.keys())
        if not helpers:
            break
        lifted.body[:0] = [private[name] for name in helpers]

    names = tuple(sorted(free))
    lifted.args.kwonlyargs += [ast.arg(name) for name in names]
    lifted.args.kw_defaults += [None] * len(names)
    function = source.build(lifted, like)
    function.__defaults__ = tuple(map(ast.literal_eval, node.args.defaults))
    keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    function.__kwdefaults__ = {arg.arg: ast.literal_eval(value) for arg, value in keywords if value}
    return Lifted(function, lifted, names)


def _defaults(node: Definition) -> list[ast.expr]:
    return [each for each in (*node.args.defaults, *node.args.kw_defaults) if each is not None]


def outline(node: ast.BinOp, x: str) -> tuple[Definition, tuple[ast.expr, ...]]:
    """Return `x * cos + turn(x) * sin` as a function, and the expressions for its arguments."""
    body = copy.deepcopy(node)
    arguments: list[ast.expr] = [ast.copy_location(ast.Name(x, ast.Load()), node)]
    for term, own in ((body.left, node.left), (body.right, node.right)):
        for side in ("left", "right"):
            if x not in patterns.names(getattr(own, side)):
                setattr(term, side, ast.Name(f"_rope_jit_{len(arguments)}", ast.Load()))
                arguments.append(getattr(own, side))
    for each in ast.walk(body):
        if isinstance(each, ast.Name) and each.id == x:
            each.id = "_rope_jit_0"
    parameters = [f"_rope_jit_{index}" for index in range(len(arguments))]
    return source.returning(body, parameters), tuple(arguments)
