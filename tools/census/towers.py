"""Read from the source of a transformers model which of its classes rotate."""

import ast
import re

ROTATION = re.compile(r"(apply|rotate)\w*_(rotary|rope)|rotate_queries")
# A call on an indented line. A folder may define a rotary function and never use it.
CALL = re.compile(rf"^ +(?!def ).*({ROTATION.pattern})\w*\(", re.MULTILINE)
CONSTRUCTORS = ("__init__", "get_layers")


def rotates(source: str) -> bool:
    return ("rot" in source or "_rope" in source) and CALL.search(source) is not None


def towers(source: str) -> list[str]:
    """The innermost pretrained-model classes that hold a module that rotates."""
    uses, bases, found = {}, {}, set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign):  # A table of attention classes.
            uses[ast.unparse(node.targets[0])] = _names_in(node.value)
        elif isinstance(node, ast.ClassDef):
            bases[node.name] = [ast.unparse(base) for base in node.bases]
            for method in node.body:
                if isinstance(method, ast.FunctionDef) and method.name in CONSTRUCTORS:
                    uses.setdefault(node.name, set()).update(_names_in(method))
                if any(ROTATION.search(name) for name in _called_in(method)):
                    found.add(node.name)

    def is_model(name: str) -> bool:
        return name == "PreTrainedModel" or any(map(is_model, bases.get(name, ())))

    parts = found
    while parts := {name for name in parts if not is_model(name)}:
        parts = {name for name, used in uses.items() if used & parts} - found
        found |= parts
    return [name for name in bases if name in found and is_model(name)]


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _called_in(tree: ast.AST) -> set[str]:
    called = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {getattr(function, "id", None) or getattr(function, "attr", "") for function in called}
