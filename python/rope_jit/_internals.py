"""Every private name of PyTorch that the package uses.

The package imports without any of them. If a name is gone, a public or slower way takes its place.
Where there is no such way, the one feature that needs the name raises an error.
"""

import contextlib
import functools
import pkgutil
import sys
import weakref
from collections.abc import Callable, Iterator
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.modules import module as modules

from rope_jit import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])


@functools.cache
def private(name: str, feature: str) -> Any:
    """Return the object with this dotted name, or raise an error that names the `feature`."""
    found = _find(name)
    if found is None:
        raise _missing(name, feature)
    return found


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _missing(name: str, feature: str) -> RuntimeError:
    return RuntimeError(
        f"{feature} needs {name}, which PyTorch {torch.__version__} does not have; "
        "update rope-jit, or use an older PyTorch"
    )


def _maybe() -> bool:
    """Replace a test that PyTorch lacks. Calls then go through the operator, which is safe."""
    return True


# The public functions wrap the private ones in Python, which would slow every call.
is_tracing = _find("torch._C:_is_tracing") or _find("torch.jit:is_tracing") or bool
increment_version = _find("torch._C:_increment_version") or torch.autograd.graph.increment_version
assert_async = _find("torch:_assert_async") or torch._assert
current_gpu = _find("torch._C:_cuda_getDevice") or torch.cuda.current_device

_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack") or _maybe
_transforms = _find("torch._C:_are_functorch_transforms_active")
_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor")

# Each returns a true value while something wants to see operators as they are called.
INTERCEPTORS = (
    _dispatch_modes,
    _find("torch._C:_is_torch_function_mode_enabled") or _maybe,
    _transforms or _maybe,
    is_tracing,
)

# Whether autocast may be on for any device, whether `torch.func` is, and whether a trace records.
MODES = (_find("torch._C:_is_any_autocast_enabled") or _maybe, _transforms or bool, is_tracing)

# An object, and the name of its attribute that is negative outside forward-mode differentiation.
DUAL_LEVEL: tuple[object, str] = (
    (forward_ad, "_current_level")
    if hasattr(forward_ad, "_current_level")
    else (SimpleNamespace(level=0), "level")
)


def may_have_tangents() -> bool:
    """Tell whether forward-mode differentiation may be under way."""
    return bool(getattr(*DUAL_LEVEL) >= 0)


def under_torch_func() -> bool:
    """Tell whether a transform of `torch.func` is known to be active."""
    return _transforms is not None and bool(_transforms())


def is_transformed() -> bool:
    """Tell whether `may_have_tangents` or `under_torch_func` holds, in one call."""
    return bool(getattr(*DUAL_LEVEL) >= 0 or (_transforms is not None and _transforms()))


def is_batched_gradient(x: Tensor) -> bool:
    """Tell whether `x` is one of the gradients that `is_grads_batched` sends through a backward."""
    return _legacy_batched is not None and not is_dynamo_compiling() and bool(_legacy_batched(x))


def decompose_in_inductor(operator: Any, function: Callable[..., Any]) -> None:
    """Have Inductor compile `function` in the operator's place, if it can be told to."""
    table = _find("torch._inductor.decomposition:decompositions")
    forget = _find("torch._inductor.decomposition:fast_random_decomps.cache_clear")
    if table is not None and forget is not None:
        table[operator] = function
        forget()


def cuda_allocator() -> object:
    """Return the allocator of compiled code, which skips the dispatcher, or None."""
    return _find("torch._C:_dynamo.guards._empty_strided_cuda")


def below_autograd() -> Any:
    """Return a context in which an operator skips its autograd kernel."""
    return private("torch._C:_AutoDispatchBelowAutograd", "a call that PyTorch observes")()


def base_of(x: Tensor) -> Tensor:
    """Return the tensor of which `x` is a view, or `x`."""
    try:
        base = x._base
    except AttributeError:
        raise _missing("Tensor._base", "writing in place under autograd") from None
    return x if base is None else base


def is_ordinary_view(view: Tensor) -> bool:
    """Tell whether autograd can follow a write to this view, as it cannot after `split`."""
    feature = "writing to a view under autograd"
    made = private("torch._C:_autograd._get_creation_meta", feature)(view)
    return bool(made == private("torch._C:_autograd.CreationMeta.DEFAULT", feature))


def example(value: Any) -> Any:
    """Return what a symbolic int was when tracing began, None if unknown, and add no guard."""
    if not isinstance(value, torch.SymInt):
        return value
    try:
        return value.node.hint
    except AttributeError:
        raise _missing("SymInt.node.hint", "a call with dynamic shapes") from None


def is_fake(x: Tensor) -> bool:
    """Tell whether `x`, which is of a subclass, has no values."""
    return bool(private("torch._subclasses.fake_tensor:is_fake", "Rope on a tensor subclass")(x))


def outside_modes() -> Any:
    """Return a context in which no dispatch mode is active."""
    name = "torch.utils._python_dispatch:_disable_current_modes"
    if _find(name) is None and not _dispatch_modes():
        return contextlib.nullcontext()
    return private(name, "a Rope's first call under a dispatch mode")()


def outside_selective_checkpoint() -> Any:
    """Return a context that hides operators from a selective checkpoint.

    The checkpoint matches the operators of its two runs by their order. One that only the first
    run calls would put them out of step.
    """
    if not is_dynamo_compiling() and _dispatch_modes():
        current = _find("torch.utils._python_dispatch:_get_current_dispatch_mode")
        pop = _find("torch.utils._python_dispatch:_pop_mode_temporarily")
        if current and pop and type(current()).__module__ == "torch.utils.checkpoint":
            return pop()
    return contextlib.nullcontext()


def constant_to_dynamo(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without importing all of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def mark_static(tensor: Tensor) -> None:
    """Promise the compiler that neither the shape nor the address of `tensor` changes."""
    private("torch._dynamo:mark_static", "compiling a Rope")(tensor)
    private("torch._dynamo:mark_static_address", "compiling a Rope")(tensor, guard=False)


def dynamo_is_exporting() -> bool:
    """Tell, from a function that Dynamo runs while it traces, whether that is for an export."""
    name = "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx"
    return bool(private(name, "compiling a Rope")().export)


@constant_to_dynamo
def dynamo_feeds_inductor() -> bool:
    """Tell, while Dynamo traces, whether Inductor gets the graph. False if unknown."""
    current = _find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    backend = current and getattr(current().output, "compiler_fn", None)
    return getattr(backend, "_compiler_name", None) == "inductor"


# The attributes of a module that hold its hooks; then an object, and those for all modules.
MODULE_HOOKS = (
    ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    modules,
    (
        *("_global_forward_hooks", "_global_forward_pre_hooks"),
        *("_global_backward_hooks", "_global_backward_pre_hooks"),
    ),
)


def has_hooks(module: Module) -> bool:
    """Tell whether calling a module does more than run its forward."""
    own, holder, shared = MODULE_HOOKS
    try:
        if is_dynamo_compiling():
            found = [getattr(module, name) for name in own]
            return any(len(each) for each in found + [getattr(holder, name) for name in shared])
        return _native.has_hooks(module)
    except AttributeError as error:
        raise _missing(f"the modules' {error.name}", "patch") from None


def is_compiled(module: Module) -> bool:
    """Tell whether `Module.compile` was called on it."""
    return module._compiled_call_impl is not None


def members(module: Module) -> tuple[dict[str, Any], ...]:
    """Return a module's parameters, buffers and children, by name."""
    return module._parameters, module._buffers, module._modules


# The key in a module's `__dict__` of its parameters, which are much quicker to read from there.
PARAMETERS = "_parameters"


def uncompiled(function: Any) -> Any:
    """Return the function that `torch.compile` was given for this one, or None."""
    inner = getattr(function, "_torchdynamo_orig_callable", None)
    return inner if function.__globals__.get("__name__") == "torch._dynamo.eval_frame" else None


def references(x: Any) -> tuple[int, ...]:
    """Count what refers to a tensor, to its memory, and to the tensor of which it is a view."""
    storage, counts = x.untyped_storage(), []
    for each in (x,) if x._base is None else (x, x._base):
        counts += [sys.getrefcount(each), each._use_count(), weakref.getweakrefcount(each)]
    users = private("torch._C:_storage_Use_Count", "patch")(storage._cdata)
    # Memory that came from another library cannot be resized.
    return *counts, users, sys.getrefcount(storage), storage.resizable()


DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode") or object
NO_TORCH_FUNCTION = _find("torch._C:_disabled_torch_function_impl")


def without_storage(cls: type, shape: Any, strides: Any, dtype: Any, device: Any) -> Any:
    """Return a tensor of a subclass that has no memory."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, shape, strides, dtype=dtype, device=device)


def outside_python_dispatch() -> Any:
    """Return a context in which operators on plain tensors reach no dispatch mode."""
    return private("torch._C:_DisableTorchDispatch", "patch")()


@contextlib.contextmanager
def unobserved(symbolic: bool) -> Iterator[None]:
    """Hide operators from this thread's modes, and run them as outside `inference_mode`."""
    grad = torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        if _dispatch_modes() or symbolic:
            stack.enter_context(outside_modes())
        stack.enter_context(private("torch._C:DisableTorchFunction", "patch")())
        if symbolic:
            stack.enter_context(
                private("torch._dispatch.python:enable_python_dispatcher", "patch")()
            )
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
        yield


def formula_of(size: torch.SymInt) -> Any:
    """Return a symbolic int as an expression of SymPy's."""
    return size.node.expr


def while_tracing(function: Callable[..., None], given: tuple[Any, ...]) -> None:
    """Have Dynamo call `function(memo, *given)` at once, untraced and with fake tensors.

    `memo` is a dict that lasts as long as the graph's symbols do.
    """
    from torch._dynamo.comptime import comptime

    comptime(_call_untraced)


def _call_untraced(context: Any) -> None:
    function, given = (
        _as_python(context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker())
        for name in ("function", "given")
    )
    graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    function(vars(graph).setdefault("_rope_jit_memo", {}), *given)


def _as_python(variable: Any) -> Any:
    """Return what one of Dynamo's variables stands for, or an object that is nothing known."""
    variables, variable = private("torch._dynamo:variables", "compiling"), variable.realize()
    if isinstance(variable, variables.TensorVariable | variables.SymNodeVariable):
        return variable.as_proxy().node.meta["example_value"]
    if isinstance(variable, variables.BaseListVariable | variables.NamedTupleVariable):
        cls, items = variable.python_type(), [_as_python(each) for each in variable.items]
        return cls(*items) if cls is slice or hasattr(cls, "_fields") else cls(items)
    if isinstance(variable, variables.UserMethodVariable):
        owner = variable.im_self if hasattr(variable, "im_self") else variable.obj
        return MethodType(variable.fn, _as_python(owner))
    if isinstance(variable, variables.FunctoolsPartialVariable):
        keywords = {name: _as_python(each) for name, each in variable.keywords.items()}
        function, *given = map(_as_python, (variable.func, *variable.args))
        return functools.partial(function, *given, **keywords)
    if isinstance(variable, variables.UserDefinedObjectVariable):
        return variable.value
    is_known = variable.is_python_constant() and not isinstance(variable, variables.GetAttrVariable)
    return variable.as_python_constant() if is_known else object()
