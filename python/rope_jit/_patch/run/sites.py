"""What rewritten code calls in the place of a norm, a rotary function or a helper.

A site gets the callee that the model's code names at that moment. It takes the call only if a proof
holds for this very call, and else just makes it.
"""

import functools
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from rope_jit import _internals
from rope_jit._patch.callees import resolve
from rope_jit._patch.expressions import Call, Slot
from rope_jit._patch.recognise import trusted
from rope_jit._patch.recognise.guards import facts_of
from rope_jit._patch.recognise.proof import ROTATION, Verdict
from rope_jit._patch.recognise.sandbox import HOOKED
from rope_jit._patch.report import Place
from rope_jit._patch.run import programs
from rope_jit._patch.run.lazy import EAGER, Lazy, Value, materialise
from rope_jit._patch.run.prover import CHANGED, Found, Plan, Prover
from rope_jit._patch.run.scope import Scope
from rope_jit._patch.run.sources import Source
from rope_jit._patch.run.stages import Stage


class Site(Prover):
    """For a norm or a rotary function. Unless `is_lazy`, it is launched at once.

    With `waits`, nothing is expected to take its result over, but others may share its launch.
    """

    __slots__ = ("_expected", "is_lazy", "shares", "waits")

    def __init__(self, *terms: Any, is_lazy: bool, waits: bool, expected: Any) -> None:
        super().__init__(*terms)
        self.is_lazy, self.waits = is_lazy, waits
        self._expected = expected  # The code that was seen to be taken.
        self.shares = is_lazy and self.question.wanted == ROTATION  # Its tables, with others.

    def call(self, scope: Scope, callee: Any, /, *given: Any, **named: Any) -> Any:
        """Return what `callee` would, or lazy tensors in its place."""
        if not (scope.graph or is_dynamo_compiling()):
            return EAGER.call(self, scope, callee, given, named)
        if scope.is_broken():
            return _at_once(self, scope, callee, given, named)
        return self.take(scope, callee, given, named, None)

    def take(self, scope: Scope, callee: Any, given: Any, named: Any, found: Found | None) -> Any:
        """Do the call. `native/sites.cpp` has the same steps for a plan that is known and usual."""
        if found is None:
            given = tuple([_settled(each) for each in given])
            named = {key: _settled(each) for key, each in named.items()}
            found = self.find(callee, given, named)
        plan, tensors = found
        if plan.reason:
            return self._leave(scope, plan.verdict, callee, given, named)
        if plan.has_lazy_table:
            real = {key: materialise(each) for key, each in named.items()}
            return self.call(scope, callee, *materialise(given), **real)

        sources: dict[int, Source] = {}
        numbers: tuple[int, ...] = ()
        is_waiting = self.waits
        for x in tensors:
            if type(x) is Lazy:
                sources |= x.storage.sources
                is_waiting = is_waiting or x.storage.is_waiting
                x.storage.take()
            else:
                number, sources[number] = scope.source(x, self.shares)
                numbers += (number,)
        values = plan.values.get(numbers) or self.values_of(plan, tensors, numbers)
        # The engine may refuse the placements of DTensors, when it is too late to leave the call.
        if not self.is_lazy or (self.shares and plan.is_sharded) or plan.container is list:
            return self.launch(scope, plan, values, sources, callee, given, named)
        lazy = [scope.lazy(each, sources, is_waiting) for each in values]
        return lazy[0] if plan.container is None else tuple(lazy)

    def launch(self, scope: Scope, plan: Plan, values: Any, sources: Any, *call: Any) -> Any:
        """Return the results at once, or else those of the model's own `call`."""
        try:
            results = scope.launch(values, sources)
        except ValueError as error:  # The engine refused the call, and has written nothing.
            return self._leave(scope, Verdict(str(error), True), *call)
        return results[0] if plan.container is None else plan.container(results)

    def values_of(self, plan: Plan, tensors: Any, numbers: tuple[int, ...]) -> tuple[Value, ...]:
        """Return the results of a plan whose real tensors have these numbers."""
        rest, inputs = list(numbers), []
        for x in tensors:
            inputs.append(x.value.expression if type(x) is Lazy else Slot(rest.pop(0), facts_of(x)))
        slots = tuple([each if type(each) is Slot else None for each in inputs])
        plan.values[numbers] = tuple(
            [
                Value(
                    Call("stage", (inputs[form.x], Stage(form, slots, self.place), facts), ()),
                    facts,
                )
                for form, facts in plan.verdict.results
            ]
        )
        return plan.values[numbers]

    def _leave(self, scope: Scope, verdict: Verdict, callee: Any, given: Any, named: Any) -> Any:
        if not is_compiling():
            scope.leave(self.place, verdict.reason)
            if self._expected is not None and _code_of(callee) is not self._expected:
                scope.status.warn_replaced(self.place.code)
        given, named = materialise(given), {key: materialise(x) for key, x in named.items()}
        return callee(*given, **named) if verdict.is_pure else scope.call(callee, *given, **named)


@programs.untraced
def _at_once(site: Site, scope: Scope, callee: Any, given: Any, named: Any) -> Any:
    return materialise(site.call(scope.fork(), callee, *given, **named))


def _settled(x: Any) -> Any:
    """Return an argument with no lazy tensor but one that is the argument itself."""
    return x if type(x) is Lazy and x.current() is not None else materialise(x)


def _code_of(callee: Any) -> Any:
    """Return the code that a call is about, also where a hook wraps it."""
    while isinstance(callee, functools.partial):
        callee = callee.func
    own = vars(callee).get("forward") if isinstance(callee, Module) else None
    function = resolve(own if isinstance(own, FunctionType | MethodType) else callee)[0]
    return getattr(trusted.hub_function(function) or function, "__code__", None)


class Helper:
    """For a function or a module that has been rewritten too. `places` are the sites in it."""

    def __init__(self, function: FunctionType, rewritten: Any, places: list[Place]) -> None:
        self.function, self.rewritten, self.places = function, rewritten, places
        self._code, self._defaults = function.__code__, function.__defaults__

    def is_for(self, function: Any) -> bool:
        """IPython's autoreload puts new code into the old function."""
        if function is not self.function:
            return False
        return is_dynamo_compiling() or (
            function.__code__ is self._code and function.__defaults__ is self._defaults
        )

    def choose(self, scope: Scope, callee: Any) -> Any:
        """Return what to call in the place of `callee`, with the scope as a further keyword."""
        if callee is self.function and self.is_for(callee):
            return self.rewritten
        if is_dynamo_compiling() and programs.is_opaque(callee):
            return functools.partial(_call_own, callee)
        if isinstance(callee, functools.partial):
            return functools.partial(
                self.choose(scope, callee.func), *callee.args, **callee.keywords
            )
        function, owner = resolve(callee)
        reason = "" if self.is_for(function) else CHANGED
        if isinstance(callee, Module) and not reason:
            is_replaced = "forward" in callee.__dict__ or _internals.is_compiled(callee)
            reason = HOOKED if _internals.has_hooks(callee) else ""
            reason = "something else has replaced its forward" if is_replaced else reason
        if not reason:
            return self.rewritten if owner is None else functools.partial(self.rewritten, owner)
        self.leave(scope, reason)
        return functools.partial(_call_own, callee)

    def leave(self, scope: Scope, reason: str) -> None:
        """Note that the model's own function takes a call."""
        if not is_dynamo_compiling():
            for place in self.places:
                scope.leave(place, reason)
            if reason is CHANGED:
                scope.status.warn_replaced(self.function.__qualname__)


def _call_own(callee: Any, /, *given: Any, _rope_jit_scope: Scope, **named: Any) -> Any:
    named = {key: materialise(each) for key, each in named.items()}
    return _rope_jit_scope.call(callee, *materialise(given), **named)


def inherited(function: Any, cls: type, owner: Any, name: str) -> Any:
    """Return `super(cls, owner).name`, as something that Dynamo can look into."""
    if is_dynamo_compiling() and function is super:
        bases = type(owner).__mro__
        found = [base for base in bases[bases.index(cls) + 1 :] if name in base.__dict__]
        if found and isinstance(found[0].__dict__[name], FunctionType):
            return functools.partial(getattr(found[0], name), owner)
    return getattr(function(cls, owner), name)


def step(
    scope: Scope, name: str, function: Any, callee: Any, x: Any, /, *given: Any, **named: Any
) -> Any:
    """Stand for `rearrange`, `isinstance`, or a function that does what a tensor's method does."""
    if callee is function and type(x) is Lazy:
        if function is not isinstance:
            return x.step(name, given, named)
        # Another metaclass may look at the tensor itself.
        if type(given[0]) in (type, type(Tensor)) and x.value.facts.kind is Tensor:
            return issubclass(Tensor, given[0])
    x = materialise(x)
    return (
        callee(x, *given, **named) if callee is function else scope.call(callee, x, *given, **named)
    )
