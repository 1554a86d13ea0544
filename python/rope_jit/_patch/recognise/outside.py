"""What a sandboxed function gets in the place of an object: a view that can only be read."""

import inspect
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from torch.nn import Module

from rope_jit import _internals
from rope_jit._patch.callees import is_library, is_plain, package

if TYPE_CHECKING:
    from rope_jit._patch.recognise.sandbox import Sandbox

_MISSING: Any = object()
_BINDS = (FunctionType, staticmethod, classmethod, MemberDescriptorType, GetSetDescriptorType)
_LOOKUPS = ("get", "__getitem__", "__contains__", "__len__")


class Path(NamedTuple):
    """An object, the guard's expression for it, and what the function's source calls it."""

    value: Any
    expression: str
    name: str

    def attribute(self, name: str) -> "Path":
        return Path(getattr(self.value, name), f"{self.expression}.{name}", f"{self.name}.{name}")

    def item(self, key: Any) -> "Path":
        return Path(self.value[key], f"{self.expression}[{key!r}]", f"{self.name}[{key!r}]")


def parts(outside: "Outside") -> tuple["Sandbox", Path]:
    """Return the sandbox of a view, and what it shows."""
    found: tuple[Sandbox, Path] = object.__getattribute__(outside, "parts")
    return found


class Outside:
    """Each read goes into the guard. Anything else leaves the call to the model."""

    def __init__(self, sandbox: "Sandbox", path: Path) -> None:
        object.__setattr__(self, "parts", (sandbox, path))

    def __getattribute__(self, name: str) -> Any:
        sandbox, path = parts(self)
        if name == "is_exactly":  # For formulas of our own. The guard checks the type.
            return lambda cls: type(path.value) is cls
        if name == "__class__":  # `isinstance` asks for it, and must get a real class.
            return Outside
        if name in _LOOKUPS and _is_container(path.value, name):
            return lambda *given: _look_up(sandbox, path, name, *given)
        return _attribute(sandbox, path, name)

    def __call__(self, *given: Any, **named: Any) -> Any:
        sandbox, path = parts(self)
        return sandbox.call(path, given, named)

    def __getitem__(self, key: Any) -> Any:
        return self.__getitem__(key)

    def __contains__(self, key: Any) -> Any:
        return self.__contains__(key)

    def __len__(self) -> Any:
        return self.__len__()

    def __bool__(self) -> bool:
        cls = type(parts(self)[1].value)
        if hasattr(cls, "__bool__"):
            return bool(self.__bool__())
        return not hasattr(cls, "__len__") or len(self) > 0

    def __enter__(self) -> None:
        sandbox, path = parts(self)
        if type(path.value).__module__ != "_thread":  # A lock changes no value.
            sandbox.refuse(f"it enters `{path.name}`")

    def __exit__(self, *exception: object) -> None:
        pass


def _refusing(verb: str) -> Any:
    def refuse(self: Outside, *given: Any) -> NoReturn:
        sandbox, path = parts(self)
        sandbox.refuse(f"it {verb} `{path.name}`")

    return refuse


for _name in ("setattr", "delattr", "setitem", "delitem"):
    setattr(Outside, f"__{_name}__", _refusing("writes to"))
for _name in "eq ne lt le gt ge hash iter index float repr str format add radd mul rmul".split():  # noqa: SIM905
    setattr(Outside, f"__{_name}__", _refusing("computes with the object"))


class Frozen(list[Any]):
    """A copy of a list that the function did not make."""

    refuse: Any


def _frozen(self: Frozen, *given: Any, **named: Any) -> Any:
    self.refuse()


for _name in "append extend insert pop remove clear sort reverse".split():  # noqa: SIM905
    setattr(Frozen, _name, _frozen)
for _name in ("setitem", "delitem", "iadd", "imul"):
    setattr(Frozen, f"__{_name}__", _frozen)


def _is_container(value: Any, method: str) -> bool:
    own = getattr(type(value), method, None)
    builtin = any(own is getattr(cls, method, _MISSING) for cls in (dict, set, frozenset))
    return builtin and not hasattr(value, "__missing__")


def _look_up(sandbox: "Sandbox", path: Path, method: str, *given: Any) -> Any:
    if not is_plain(given[:1]):
        sandbox.refuse(f"it looks an object up in `{path.name}`")
    if method == "__len__":
        return sandbox.wrap(Path(len(path.value), f"len({path.expression})", path.name))
    key = repr(given[0]) if type(given[0]) in (str, int) else sandbox.reads.constant(given[0])
    is_there = given[0] in path.value
    sandbox.reads.require(f"{key} {'in' if is_there else 'not in'} {path.expression}")
    if method == "__contains__":
        return is_there
    if not is_there and method == "get":
        return (*given, None)[1]
    return sandbox.wrap(path.item(given[0])._replace(expression=f"{path.expression}[{key}]"))


def _attribute(sandbox: "Sandbox", path: Path, name: str) -> Any:
    """Read an attribute, where that runs no code of the model's outside the sandbox."""
    value, cls, label = path.value, type(path.value), f"{path.name}.{name}"
    if not name.isidentifier() or name == "__dict__":
        sandbox.refuse(f"it reads `{label}`")
    if isinstance(value, ModuleType) and is_library(value):
        return sandbox.wrap(path.attribute(name), is_constant=True)
    if isinstance(value, super):
        bases = type(value.__self__).__mro__  # type: ignore[attr-defined]
        owners = [vars(each) for each in bases[bases.index(value.__thisclass__) + 1 :]]  # type: ignore[attr-defined]
        static = next((each[name] for each in owners if name in each), _MISSING)
    else:
        static = inspect.getattr_static(value, name, _MISSING)
    # The configs of transformers have one, for their other names of a field.
    if (
        isinstance(cls.__getattribute__, FunctionType)
        and package(cls.__getattribute__) != "transformers"
    ):
        sandbox.refuse(f"it reads `{label}` through `__getattribute__`")

    if static is _MISSING and isinstance(value, Module):
        if name in _internals.members(value)[0] and not sandbox.traced:
            own = sandbox.reads.variable(f"{path.expression}.__dict__")
            sandbox.reads.require(f"{name!r} not in {own}")
            getter = f"{own}[{_internals.PARAMETERS!r}][{name!r}]"
            return sandbox.wrap(path.attribute(name)._replace(expression=getter))
        if any(name in each for each in _internals.members(value)):
            return sandbox.wrap(path.attribute(name))
    if static is _MISSING:
        fallback = vars(value).get("__getattr__") if isinstance(value, ModuleType) else None
        if (fallback or getattr(cls, "__getattr__", None)) not in (None, Module.__getattr__):
            sandbox.refuse(f"it reads `{label}` through `__getattr__`")
        if not hasattr(value, name):
            sandbox.reads.require(f"not hasattr({path.expression}, {name!r})")
            raise AttributeError(f"`{label}` does not exist")
    elif type(static) is property and not isinstance(value, type | super):
        function = Path(static.fget, f"type({path.expression}).{name}.fget", label)
        return sandbox.call(sandbox.watched(function), (sandbox.wrap(path),), {})
    elif hasattr(type(static), "__get__") and not isinstance(static, (*_BINDS, MethodType)):
        sandbox.refuse(f"it uses `{label}`")
    return sandbox.wrap(path.attribute(name))
