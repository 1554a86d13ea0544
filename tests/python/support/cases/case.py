"""What a case is, and the helpers that cases share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from support.oracle import SINE_OR_NORM_SLACK, TABLE_SLACK, angle_table, assert_within_bound

CASES = {}
B, S, H, D = 2, 6, 3, 16
X = [(B, S, H, D)]
QK = [(B, S, 4, D), (B, S, 2, D)]
BHSD = [(B, 4, S, D), (B, 2, S, D)]


@dataclass
class Case:
    shapes: list  # Of the inputs that get gradients; those of one dimension are weights.
    ours: Callable
    formula: Callable
    slack: float = TABLE_SLACK
    calls: int = 1
    out_dtype: torch.dtype | None = None

    def inputs(self, device, dtype=torch.float32, requires_grad=False):
        """Views with gaps between their rows, and dense weights."""
        tensors = []
        for *outer, last in self.shapes:
            padded = torch.randn(*outer, last + (8 if outer else 0), device=device).to(dtype)
            tensors.append(padded[..., :last].requires_grad_(requires_grad))
        return tensors

    def check(self, inputs, outputs):
        """Holds outputs to the formula, and where inputs want them, the gradients too."""
        exact = [x.detach().double().requires_grad_() for x in inputs]
        outputs, expected = as_tuple(outputs), as_tuple(self.formula(*exact))
        for actual, wanted in zip(outputs, expected, strict=True):
            assert actual.dtype == (self.out_dtype or inputs[0].dtype)
            assert_within_bound(actual, wanted, self.slack)
        if not inputs[0].requires_grad:
            return
        grads = [torch.randn_like(y) for y in outputs]
        before = [grad.clone() for grad in grads]
        found = torch.autograd.grad(outputs, inputs, grads)
        wanted_grads = torch.autograd.grad(expected, exact, [grad.double() for grad in before])
        assert all(map(torch.equal, grads, before))
        for x, actual, wanted in zip(inputs, found, wanted_grads, strict=True):
            assert actual.dtype == x.dtype
            # Sums over heads or tokens cancel, so their terms can be larger than the result.
            assert_within_bound(actual, wanted, 4 * self.slack)


def inexact(shapes, ours, formula, **fields):
    """A case in which the kernel takes a sine or applies a norm."""
    return Case(shapes, ours, formula, slack=SINE_OR_NORM_SLACK, **fields)


def case(build):
    """Registers a function from a device to a Case."""
    CASES[build.__name__] = build
    return build


def as_tuple(result):
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def each(formula):
    return lambda *tensors: tuple(map(formula, tensors))


def in_place(call):
    """Wraps a call that overwrites its tensors, so that it returns them and spares the inputs."""

    def wrapped(*tensors):
        copies = [x.clone() for x in tensors]
        call(*copies)
        return tuple(copies)

    return wrapped


def tables(rows, pairs, device):
    angles = angle_table(rows, pairs, device)
    return angles, angles.cos().float(), angles.sin().float()


def in_bhsd(formula):
    return lambda x: formula(x.transpose(1, 2)).transpose(1, 2)


def in_sbhd(formula):
    return lambda x: formula(x.transpose(0, 1)).transpose(0, 1)
