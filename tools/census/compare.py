"""One model, unpatched and patched: the results, the launches, and whether the report is true."""

import random
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import rope_jit
from census import of_diffusers, of_transformers, outcomes, witness
from census.case import Case, in_bf16
from census.passes import passes

LIBRARIES = {"transformers": of_transformers, "diffusers": of_diffusers}
# Of a tensor's largest value. A wrong pairing, table or weight is off by about 1.
TOLERANCE = 2e-3


@dataclass
class Row:
    """One folder of transformers or class of diffusers, over all of its towers."""

    library: str
    name: str
    exact: bool
    launches: int = 0
    rotations: int = 0  # The launches that rotate.
    has_norm: bool = False  # A norm of any kind stands straight before or after a rotation.
    fused: bool = False
    passes: list[str] = field(default_factory=list)  # Over q and k, beside ours.
    left: list[str] = field(default_factory=list)
    surprises: list[str] = field(default_factory=list)  # Where the run belied the expectation.
    faults: list[str] = field(default_factory=list)

    @property
    def taken(self) -> bool:
        return self.rotations > 0

    @property
    def reached(self) -> set[str]:
        if self.exact or not self.taken:
            return {"exact"} if self.taken else set()
        return {"taken", *["fused"] * self.fused, *["one-pass"] * (not self.passes)}

    def lost(self) -> list[str]:
        return outcomes.lost(self.name, self.reached, self.exact)


def models(
    libraries: Iterable[str] = LIBRARIES, sample: int | None = None, seed: int = 0
) -> list[tuple[str, str]]:
    """Return the library and name of every model that rotates, or of a sample of each library."""
    found = []
    for library in libraries:
        names = LIBRARIES[library].names()
        if sample is not None:
            names = random.Random(seed).sample(names, min(sample, len(names)))
        found += [(library, name) for name in names]
    return found


def examine(library: str, name: str, exact: bool = False) -> Row:
    """With `exact`, the model is in bf16, and its outputs must keep every bit."""
    row = Row(library, name, exact)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in LIBRARIES[library].build(name):
            narrow = in_bf16(case) if exact else case
            if narrow is None:
                row.surprises.append(f"{type(case.model).__name__} runs only in fp32")
            _examine(narrow or case, row, exact)
    return row


def _examine(case: Case, row: Row, exact: bool) -> None:
    def results(output: Any) -> dict[str, Tensor]:
        return _outputs(output) if exact else _results(case, output)

    same = _same_bits if exact else _close
    row.has_norm |= not exact and witness.has_norm(case)
    expected = inferred = results(case.run(case.model))
    if exact:  # Without gradients, PyTorch may choose other kernels.
        with torch.no_grad():
            inferred = results(case.run(case.model))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with rope_jit.patch(case.model, exact=exact) as report:
            promised = report.replaced
            with witness.launches(case.model) as launches:
                output = case.run(case.model)
            row.faults += _differences(results(output), expected, same)
            row.faults += _untruths(report, launches)
            before = rope_jit.statistics().host_calls
            with torch.no_grad(), witness.launches(case.model) as launches:
                row.faults += _differences(_outputs(case.run(case.model)), inferred, same)
            count = rope_jit.statistics().host_calls - before
            row.faults += _untruths(report, launches)
            row.surprises += _surprises(promised, report)
            row.left += sorted(set(report.left.values()) - set(row.left))
            row.passes += [] if exact else passes(lambda: case.run(case.model))
    if count != len(launches):
        row.faults.append(f"the engine counted {count} of {len(launches)} launches")
    row.faults += {f"warned: {w.message}" for w in caught if "rope_jit" in str(w.message)}
    row.launches += count
    row.rotations += sum(launch.rotates for launch in launches)
    row.fused |= any(launch.has_norm and launch.rotates for launch in launches)


def _outputs(output: Any) -> dict[str, Tensor]:
    found = [x for x in witness.tensors(output) if x.is_floating_point()]
    return {f"output {index}": x for index, x in enumerate(found)}


def _results(case: Case, output: Any) -> dict[str, Tensor]:
    """Return the outputs, and all gradients of a random projection of them as one tensor."""
    results = _outputs(output)
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (x.nan_to_num(0, 0, 0) * torch.randn(x.shape, generator=generator)).sum()
        for x in results.values()
    )
    weights = {name: x for name, x in case.model.named_parameters() if x.requires_grad}
    if not (weights and loss.requires_grad):
        return results
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    # A gradient that is zero but for rounding is judged by the size of the others.
    floor = max(x.nan_to_num(0, 0, 0).abs().max() for x in gradients if x.numel()).view(1) / 100
    named = zip(weights, gradients, strict=True)
    return results | {f"gradient of {n}": torch.cat([x.flatten(), floor]) for n, x in named}


def _close(ours: Tensor, theirs: Tensor) -> bool:
    largest = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
    return torch.allclose(ours, theirs, 0, TOLERANCE * largest, equal_nan=True)


def _same_bits(ours: Tensor, theirs: Tensor) -> bool:
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[ours.itemsize]
    return torch.equal(ours.view(integers), theirs.view(integers))


def _differences(
    actual: dict[str, Tensor], expected: dict[str, Tensor], same: Callable[[Tensor, Tensor], bool]
) -> list[str]:
    def agree(ours: Tensor, theirs: Tensor) -> bool:
        return ours.shape == theirs.shape and ours.dtype == theirs.dtype and same(ours, theirs)

    wrong = [key for key, x in actual.items() if key not in expected or not agree(x, expected[key])]
    return [f"{wrong[0]} differs, and {len(wrong) - 1} more"] if wrong else []


def _untruths(report: rope_jit.Patch, launches: list[witness.Launch]) -> list[str]:
    replaced, fused, faults = report.replaced, {}, set()
    for launch in launches:
        if (name := next((each for each in launch.callers if each in replaced), None)) is None:
            faults.add(f"a launch in {launch.callers[0]} is not reported")
        fused[name] = fused.get(name, False) or (launch.has_norm and launch.rotates)
    for name, text in replaced.items():
        if name not in fused:
            faults.add(f"{name} is reported as replaced, but launched nothing")
        elif fused[name] != ("fused" in text or "in one launch" in text):
            faults.add(f"{name} is reported as '{text}', which is untrue of its norm")
    if not replaced and not report.left:
        faults.add(repr(report))
    faults.update(text for text in report.left.values() if "could not be read" in text)
    return sorted(faults)


def _surprises(promised: dict[str, str], report: rope_jit.Patch) -> set[str]:
    def outcome(texts: dict[str, str], name: str) -> str:
        return "left" if name not in texts else "fused" if "fused" in texts[name] else "taken"

    replaced, left = report.replaced, report.left
    ran = [name for name in promised | replaced if "not been called" not in left.get(name, "")]
    pairs = {(outcome(promised, name), outcome(replaced, name)) for name in ran}
    return {f"expected {before}, was {after}" for before, after in pairs if before != after}
