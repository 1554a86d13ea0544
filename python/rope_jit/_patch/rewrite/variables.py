"""What the syntax of a function says about its variables."""

import ast

from rope_jit._patch.find import patterns, source

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)


def escaping(function: source.Definition) -> list[ast.AST]:
    """Return the inner functions that may run after this one has returned, or on another thread."""
    private = source.private_functions(function).values()
    inner = [each for each in ast.walk(function) if isinstance(each, _SCOPES)][1:]
    found: list[ast.AST] = [each for each in inner if each not in private]
    reached = {name for each in found for name in patterns.names(each)}
    while more := [each for each in private if each.name in reached and each not in found]:
        found += more
        reached |= {name for each in more for name in patterns.names(each)}
    return found


def shared(function: source.Definition) -> set[str]:
    """Return the variables that other code can see, and that must so hold real tensors."""
    declared = [each for each in ast.walk(function) if isinstance(each, ast.Global | ast.Nonlocal)]
    captured = [_captured(each) for each in escaping(function)]
    return {name for each in declared for name in each.names}.union(*captured)


def _captured(scope: ast.AST) -> set[str]:
    if not isinstance(scope, ast.GeneratorExp):
        return patterns.names(scope)
    first, *others = scope.generators  # What the first goes through is evaluated at once.
    return set().union(*map(patterns.names, (scope.elt, *first.ifs, *others)))


def last_uses(function: source.Definition) -> set[ast.Name]:
    """Return the places where a variable of the function's own is read, and never again."""
    repeated = [each for each in ast.walk(function) if isinstance(each, (*_LOOPS, *_SCOPES))][1:]
    unsafe = shared(function).union(
        *[patterns.names(each) for each in repeated if isinstance(each, _SCOPES)]
    )
    inside = {node for each in repeated for node in ast.walk(each)}
    own = set(source.bindings(function)) - unsafe
    last: dict[str, tuple[ast.stmt, list[ast.Name]]] = {}
    statements = [each for each in ast.walk(function) if isinstance(each, ast.stmt)][1:]
    for statement in sorted(statements, key=lambda each: (each.lineno, each.col_offset)):
        for node in _own_nodes(statement):
            is_read = isinstance(node, ast.Name) and (
                isinstance(node.ctx, ast.Load) or isinstance(statement, ast.AugAssign)
            )
            if is_read and isinstance(node, ast.Name) and node.id in own:
                if node.id not in last or last[node.id][0] is not statement:
                    last[node.id] = statement, []
                last[node.id][1].append(node)
    return {
        nodes[0]
        for name, (statement, nodes) in last.items()
        if len(nodes) == 1
        and nodes[0] not in inside
        and isinstance(statement, ast.Assign | ast.Return)
        if name not in source.bindings(statement) and not _is_in_try(function, statement)
    }


def _own_nodes(node: ast.AST) -> list[ast.AST]:
    """Return what a statement holds, but for the statements in its blocks."""
    children = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt)]
    return [found for each in children for found in (each, *_own_nodes(each))]


def _is_in_try(function: ast.AST, statement: ast.stmt) -> bool:
    blocks = [each for each in ast.walk(function) if isinstance(each, ast.Try | ast.Match)]
    return any(statement in ast.walk(each) for each in blocks)


def tried(function: source.Definition) -> set[ast.AST]:
    """Return the code whose errors the function catches, which must so be raised on the spot."""
    blocks = [each for each in ast.walk(function) if isinstance(each, ast.Try) and each.handlers]
    return {node for block in blocks for statement in block.body for node in ast.walk(statement)}


def names_own_class(function: source.Definition) -> bool:
    """Tell whether a method uses the class of `self` for more than to read it or to call it."""
    this = source.parameter_names(function)[:1]
    spellings = {f"type({name})" for name in this} | {f"{name}.__class__" for name in this}
    nodes = list(ast.walk(function))
    harmless = {each.func for each in nodes if isinstance(each, ast.Call)}
    harmless |= {each.value for each in nodes if isinstance(each, ast.FormattedValue)}
    harmless |= {
        e.value for e in nodes if isinstance(e, ast.Attribute) and isinstance(e.ctx, ast.Load)
    }
    return any(
        isinstance(each, ast.Call | ast.Attribute)
        and each not in harmless
        and ast.unparse(each) in spellings
        for each in nodes
    )
