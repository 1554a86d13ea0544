"""A function's syntax tree, and a function made from a tree in another one's surroundings."""

import __future__

import ast
import copy
import dis
import functools
import linecache
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

Definition = ast.FunctionDef

_LOOKS_AT_ITS_FRAME = frozenset({"locals", "vars", "dir", "eval", "exec"})
_FRAME_GETTERS = frozenset({"currentframe", "_getframe"})
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def definition(function: FunctionType) -> Definition | str:
    """Return the tree of `function`, or why it cannot be rewritten."""
    code = function.__code__
    if _looks_at_its_frame(code):  # It would see what a rewrite adds.
        return "it looks at its own variables"
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _verified(code, text) if text else "its source is not available"


@functools.lru_cache(maxsize=4096)
def _looks_at_its_frame(code: CodeType) -> bool:
    loaded = {name for name, is_global in names(code).items() if is_global}
    return bool(loaded & _LOOKS_AT_ITS_FRAME or _FRAME_GETTERS & names(code).keys())


@functools.lru_cache(maxsize=4096)
def _verified(code: CodeType, text: str) -> Definition | str:
    """Return the tree that compiles to this very code."""
    tree, found = _parsed(text)
    for node, statement, cls in found.get(code.co_firstlineno, ()):
        # An import hook such as pytest's rewrites assertions, with names that no source can have.
        hooked = not all(name.isidentifier() for name in names(code))
        asserts = [each for each in ast.walk(node) if hooked and isinstance(each, ast.Assert)]
        skipped = {n for each in asserts for n in range(each.lineno, (each.end_lineno or 0) + 1)}
        name = getattr(node, "name", "<lambda>")  # PyTorch's decorators change `co_name`.
        # A notebook compiles each statement alone, which gives other instructions for some calls.
        for module in (tree, statement):
            again = _codes(module, code.co_flags & __future__.annotations.compiler_flag)
            same, *rivals = again.get((code.co_firstlineno, name), [None])
            if same and not rivals and _instructions(same, skipped) == _instructions(code, skipped):
                return _mangled(as_definition(node), cls)
    return "its file has changed since it was imported"


_Found = tuple[ast.FunctionDef | ast.Lambda, ast.stmt, str]


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> tuple[ast.Module, dict[int, list[_Found]]]:
    """Index a file's functions by their first line, with their top statement and their class."""
    try:
        tree = ast.parse(text)
    except SyntaxError:
        tree = ast.Module([], [])
    found: dict[int, list[_Found]] = {}
    waiting: list[tuple[ast.AST, ast.stmt, str]] = [(each, each, "") for each in tree.body]
    for node, statement, cls in waiting:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append((node, statement, cls))
        inner = node.name if isinstance(node, ast.ClassDef) else cls
        waiting += [(child, statement, inner) for child in ast.iter_child_nodes(node)]
    return tree, found


@functools.lru_cache(maxsize=32)
def _codes(tree: ast.Module | ast.stmt, flags: int) -> dict[tuple[int, str], list[CodeType]]:
    module = tree if isinstance(tree, ast.Module) else ast.Module([tree], [])
    codes = [compile(module, "", "exec", flags, dont_inherit=True)]
    found: dict[tuple[int, str], list[CodeType]] = {}
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        found.setdefault((code.co_firstlineno, code.co_name), []).append(code)
    return found


def _instructions(code: CodeType, skipped: set[int]) -> list[object]:
    """Return the parameters and the instructions, but for those on the `skipped` lines."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    count = code.co_argcount + code.co_kwonlyargcount
    found: list[object] = [code.co_varnames[:count], code.co_argcount, code.co_posonlyargcount]
    for step in dis.get_instructions(code):
        if lines.get(step.offset) in skipped or step.opname in ("EXTENDED_ARG", "NOP"):
            continue
        if isinstance(step.argval, CodeType):
            found.append(_instructions(step.argval, skipped))
        elif step.opcode in _JUMPS and skipped:
            found.append((step.opname, lines.get(step.argval)))
        else:
            value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            found.append((step.opname, lines.get(step.offset), type(value), value))
    return found


def _mangled(node: Definition, cls: str) -> Definition:
    """Return the tree with the names that Python gives a class's private ones."""
    node = copy.deepcopy(node)
    for each in ast.walk(node):
        for field in ("id", "attr", "arg"):
            name = getattr(each, field, None)
            if cls and isinstance(name, str) and name.startswith("__") and not name.endswith("__"):
                setattr(each, field, f"_{cls.lstrip('_')}{name}")
    return node


def as_definition(node: ast.FunctionDef | ast.Lambda) -> Definition:
    """Return a lambda as the `def` that does the same."""
    if isinstance(node, ast.FunctionDef):
        return node
    return returning(node.body, node.args)


def returning(value: ast.expr, parameters: ast.arguments | list[str]) -> Definition:
    """Return a function that evaluates one expression."""
    node = _parse_function("function", parameters if isinstance(parameters, list) else [])
    if not isinstance(parameters, list):
        node.args = parameters
    node.body = [ast.copy_location(ast.Return(value), value)]
    return ast.copy_location(node, value)


def _parse_function(name: str, parameters: list[str]) -> Definition:
    node = ast.parse(f"def {name}({', '.join(parameters)}): pass").body[0]
    assert isinstance(node, ast.FunctionDef)
    return node


def parameter_names(node: ast.FunctionDef | ast.Lambda) -> list[str]:
    """Return the names of all parameters, the positional ones first."""
    given = node.args
    every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
    return [each.arg for each in every if each is not None]


def bindings(node: ast.AST) -> list[str]:
    """Return each name as often as it is bound in `node`, inner functions included."""
    names = []
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
            names.append(each.id)
        elif isinstance(each, ast.arg):
            names.append(each.arg)
        elif isinstance(each, ast.alias):
            names.append((each.asname or each.name).partition(".")[0])
        elif each is not node and isinstance(name := getattr(each, "name", None), str):
            names.append(name)
    return names


@functools.lru_cache(maxsize=4096)
def names(code: CodeType) -> dict[str, bool]:
    """Tell of each name, in inner functions too, whether it is loaded as a global."""
    found: dict[str, bool] = {}
    for step in dis.get_instructions(code):
        uses = names(step.argval) if isinstance(step.argval, CodeType) else {}
        if step.opcode in dis.hasname:
            uses[step.argval] = step.opname == "LOAD_GLOBAL"
        found |= {name: is_global or found.get(name, False) for name, is_global in uses.items()}
    return found


def _compile(node: Definition, like: CodeType, free: tuple[str, ...]) -> CodeType:
    inner = copy.copy(node)
    # Under its own name it would hide a global of that name.
    inner.name, inner.decorator_list = "_rope_jit_function", []
    vars(inner).update(type_params=[])
    outer = _parse_function("outer", list(free))
    outer.body = [inner]
    tree = ast.fix_missing_locations(ast.Module([outer], []))
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(tree, like.co_filename, "exec", flags, dont_inherit=True)
    for name in (outer.name, inner.name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code.replace(co_name=node.name)


def build(
    node: Definition, like: FunctionType, variables: Mapping[str, Any] | None = None
) -> FunctionType:
    """Compile `node` with the very globals and closure of `like`, and with more `variables`."""
    cells = dict(zip(like.__code__.co_freevars, like.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in (variables or {}).items()}
    code = _compile(node, like.__code__, tuple(cells))
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, like.__globals__, node.name, None, closure)


def outer_variable(function: FunctionType, name: str) -> Any:
    """Return what a name that is not local means in `function`, or raise KeyError."""
    free = function.__code__.co_freevars
    if name not in free:
        scope = function.__globals__
        return scope[name] if name in scope else getattr(function, "__builtins__", {})[name]
    try:
        return (function.__closure__ or ())[free.index(name)].cell_contents
    except ValueError:
        raise KeyError(name) from None


def is_generator(node: ast.AST) -> bool:
    """Tell whether a function, or one inside it, yields."""
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(node))


def private_functions(node: Definition) -> dict[str, Definition]:
    """Return the inner functions that nothing but a call by name can reach."""
    nodes, bound = list(ast.walk(node)), bindings(node)
    called = {id(each.func) for each in nodes if isinstance(each, ast.Call)}
    passed = {each.id for each in nodes if isinstance(each, ast.Name) and id(each) not in called}
    return {
        each.name: each
        for each in nodes[1:]
        if isinstance(each, ast.FunctionDef) and not each.decorator_list and not is_generator(each)
        if bound.count(each.name) == 1 and each.name not in passed
    }
