"""Finding the verdict for a call: by a guard if there was one like it, and else by a proof."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from rope_jit import _internals
from rope_jit._patch.expressions import Facts, NotShownError
from rope_jit._patch.recognise import proof
from rope_jit._patch.recognise.guards import Guard, Reads, facts_of, unfit_mode
from rope_jit._patch.recognise.proof import Question, Verdict
from rope_jit._patch.recognise.sizes import Sizes
from rope_jit._patch.report import Place, Progress
from rope_jit._patch.run import programs
from rope_jit._patch.run.lazy import EAGER, REMEMBERED, Lazy, Value

CHANGED = "it was replaced after patching; patch again"
_RESTLESS = "what it reads changes at nearly every call, and a proof costs more than it saves"
_MOST_GUARDS = 8
# A proof costs the host about as much as this many calls save it, or one call of so many elements.
_CALLS_PER_PROOF, _WORTH_A_PROOF = 16, 1 << 22

_prove: Callable[..., tuple[Reads, Verdict]] = programs.untraced(proof.prove)


class Plan:
    """A verdict, and the lazy results for each numbering of the call's sources."""

    __slots__ = (
        *("verdict", "reason", "container", "values"),
        *("has_lazy_table", "is_sharded", "is_usual"),
    )

    def __init__(self, verdict: Verdict, tensors: tuple[Any, ...] = ()) -> None:
        self.verdict, self.reason, self.container = verdict, verdict.reason, verdict.container
        self.values: dict[Any, tuple[Value, ...]] = {}
        operands = [form.x for form, _ in verdict.results]
        self.has_lazy_table = any(
            type(x) is Lazy and at not in operands for at, x in enumerate(tensors)
        )
        self.is_sharded = any(facts.kind is not Tensor for _, facts in verdict.results)
        self.is_usual = not (
            self.reason or self.has_lazy_table or self.is_sharded or self.container is list
        )


Found = tuple[Plan, tuple[Any, ...]]  # With the tensors that the call reads.


class _Known(NamedTuple):
    guard: Guard
    plans: dict[Any, Plan]
    general: dict[Any, Verdict | None]  # For all sizes, or None where each needs its own proof.
    reads: Reads


def _facts(x: Any) -> Any:
    return x.value.facts if type(x) is Lazy else x


class Prover:
    """For the calls of one place in a model's code. It joins `peers`, who ask the same question."""

    __slots__ = ("credit", "known", "latest", "peers", "place", "progress", "question")

    def __init__(
        self, question: Question, progress: Progress, place: Place, peers: list["Prover"]
    ) -> None:
        self.question, self.progress, self.place, self.peers = question, progress, place, peers
        peers.append(self)
        self.known: list[_Known] = []
        self.latest: Any = None  # The last of them that was recalled, with the key and the plan.
        self.credit: float = REMEMBERED

    def find(self, callee: Any, given: Any, named: Any) -> Found:
        """Return the plan of any call."""
        found = None if is_dynamo_compiling() else EAGER.recall(self, callee, given, named)
        return found or self._examine(callee, given, named)

    def _examine(self, callee: Any, given: Any, named: Any) -> Found:
        if reason := unfit_mode():
            return Plan(Verdict(reason)), ()
        if is_dynamo_compiling():
            return self._examine_traced(callee, given, named)
        call = callee, given, named
        if is_compiling():  # An export runs this Python itself, with fake tensors.
            self.progress.compiled.add(self.place)
            reads, verdict = self._prove(call, symbolic=True)
            read = reads.guard()(*call)
            if read is None:
                return Plan(Verdict(verdict.reason or CHANGED)), ()
            return Plan(verdict, read[1]), read[1]
        found = self._for_all_sizes(call)
        if found is None and not self._can_afford(call):
            return Plan(Verdict(_RESTLESS)), ()
        if found is None:
            reads, verdict = self._prove(call)
            found = self._remember(reads), verdict
        known, verdict = found
        if (read := known.guard(*call)) is None:
            return Plan(Verdict(verdict.reason or CHANGED)), ()
        if len(known.plans) >= REMEMBERED:
            known.plans.clear()
        plan = known.plans[EAGER.key_of(read)] = Plan(verdict, read[1])
        return plan, read[1]

    def _prove(self, call: tuple[Any, ...], **terms: Any) -> tuple[Reads, Verdict]:
        callee, given, named = call
        facts = tuple(map(_facts, given)), {key: _facts(each) for key, each in named.items()}
        return _prove(self.question._replace(**terms), callee, *facts)

    def _remember(self, reads: Reads) -> _Known:
        known = next((each for each in self.known if each.reads.is_like(reads)), None)
        known = known or _Known(reads.guard(), {}, {}, reads)
        self.known = [known, *[each for each in self.known if each is not known]][:_MOST_GUARDS]
        return known

    def _for_all_sizes(self, call: tuple[Any, ...]) -> tuple[_Known, Verdict] | None:
        """Return the verdict of a proof that holds whatever the batch and the length are."""
        for known in self.known:
            key, sizes = _general_key(known, call)
            if key in known.general:
                break
            if key and (found := _with_equal_sizes(known, key[0], call)):
                return known, found
        else:
            failures = sum(each is None for known in self.known for each in known.general.values())
            if failures >= _MOST_GUARDS or not self._can_afford(call):
                return None
            reads, proven = self._from_peers(call) or self._prove(call, general=True)
            key, sizes = _general_key(known := self._remember(reads), call)
            is_general = (
                proven.is_pure if self.question.wanted == proof.ANYTHING else not proven.reason
            )
            if len(known.general) >= REMEMBERED:
                known.general.clear()
            known.general[key or len(known.general)] = proven if key and is_general else None
        verdict = known.general.get(key)
        return verdict and (known, sizes.special(verdict))

    def _from_peers(self, call: tuple[Any, ...]) -> tuple[Reads, Verdict] | None:
        """Return another place's proof for all sizes, such as that of q's norm for k's."""
        for known in [each for peer in self.peers if peer is not self for each in peer.known]:
            if verdict := known.general.get(_general_key(known, call)[0]):
                return known.reads, verdict
        return None

    def _can_afford(self, call: tuple[Any, ...]) -> bool:
        """A checkpoint must make the same launches twice, so calls with gradients always can."""
        sizes = [torch.Size(x.shape).numel() for x in call[1] if isinstance(x, Tensor | Lazy)]
        if torch.is_grad_enabled() or sum(sizes) >= _WORTH_A_PROOF:
            return True
        reads = [(known.guard(*call), known.plans) for known in self.known if known.plans]
        settled = [
            any(repr(key[0]) == repr(read[0]) for key in plans) for read, plans in reads if read
        ]
        cost = 1 if any(settled) else _CALLS_PER_PROOF
        can_afford = self.credit >= cost
        self.credit = min(self.credit, REMEMBERED) + (-cost if can_afford else 1 / 8)
        return can_afford

    def _examine_traced(self, callee: Any, given: Any, named: Any) -> Found:
        facts = tuple([_facts(x) for x in (*given, *named.values())])
        _internals.while_tracing(_prove_for_dynamo, (self, callee, facts, tuple(named)))
        guard, settings, others, verdict = programs.latest()(facts, None)
        if not verdict.is_pure:
            return Plan(verdict), ()
        # The proof saw the objects as they were before this graph. Tracing the guard sees them now.
        read = guard(callee, given, named)
        if read is None or read[0] != settings:
            return Plan(Verdict(CHANGED)), ()
        for at, expected in others:
            if facts_of(read[1][at])[1:] != expected[1:]:
                return Plan(Verdict(CHANGED)), ()
        return Plan(verdict, read[1]), read[1]

    def is_pure(self, callee: Any, given: Any, named: Any) -> bool:
        """Tell whether a call is shown to write nothing."""
        return self.find(callee, given, named)[0].verdict.is_pure


def _general_key(known: _Known, call: tuple[Any, ...]) -> tuple[Any, Sizes]:
    read, sizes = known.guard(*call), Sizes()
    try:
        key = read and (read[0], *[sizes.general(facts_of(_facts(x))) for x in read[1]])
        hash(key)
    except (NotShownError, TypeError, AttributeError):
        return None, sizes
    return key, sizes


def _with_equal_sizes(known: _Known, settings: Any, call: tuple[Any, ...]) -> Verdict | None:
    """A batch that happens to equal the heads is served by the proof for one that did not."""
    read, sizes = known.guard(*call), Sizes()
    facts = [facts_of(_facts(x)) for x in read[1]] if read else []
    for key, verdict in known.general.items():
        is_usable = verdict is not None and not verdict.tells_sizes_apart and key[0] == settings
        if is_usable and sizes.match(key[1:], facts):
            found: Verdict = sizes.special(verdict)
            return found
    return None


def _prove_for_dynamo(memo: Any, prover: Prover, callee: Any, values: Any, keys: Any) -> None:
    values = tuple(float(each) if isinstance(each, torch.SymFloat) else each for each in values)
    count = len(values) - len(keys)
    call = callee, values[:count], dict(zip(keys, values[count:], strict=True))

    def key_of(guard: Guard) -> str | None:
        read = guard(*call)
        return read and repr((read[0], [facts_of(each) for each in read[1]]))

    for guard, key, name in memo.setdefault(prover, []):
        if key is not None and key == key_of(guard):
            programs.recall(name)
            return
    prover.progress.compiled.add(prover.place)
    reads, verdict = proof.prove(prover.question._replace(traced=True, symbolic=True), *call)
    guard = reads.guard()
    settings, tensors = (verdict.is_pure and guard(*call)) or ((), ())
    is_real = [type(x) is not Facts and not _internals.is_fake(x) for x in tensors]
    real = tuple((at, facts_of(x)) for at, x in enumerate(tensors) if is_real[at])
    name = programs.publish((guard, settings, real, verdict), values)
    memo[prover].append((guard, key_of(guard) if verdict.is_pure else None, name))
