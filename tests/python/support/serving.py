"""What the tests of 8-bit outputs and caches share."""

import pytest
import torch

from support.oracle import engine_calls

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LARGEST = {E4M3: 448.0, E5M2: 57344.0, torch.int8: 127.0}


def assert_quantised(actual, exact):
    """Require half a step of the 8-bit type, and a little for fp32 arithmetic."""
    if actual.dtype == torch.int8:
        exact, step = exact.clamp(-128, 127), 1.0
    else:
        info = torch.finfo(actual.dtype)
        exact = exact.clamp(-info.max, info.max)
        step = exact.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
    assert actual.shape == exact.shape
    slack = 1e-5 * exact.abs().max() if exact.numel() else 0
    assert ((actual.float() - exact).abs() <= step / 2 + slack).all()


def blank(*shape, dtype, device):
    return torch.zeros(shape, device=device).to(dtype)


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def _eager(function, *arguments):
    before = engine_calls()
    result = function(*arguments)
    # On a GPU, scales over a sequence take three launches.
    assert engine_calls() - before in (1, 3 if arguments[0].is_cuda else 1)
    return result


def _compiled(function, *arguments):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")(*arguments)


def _captured(function, *arguments):
    if not arguments[0].is_cuda:
        pytest.skip("only a GPU has graphs")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*arguments)
    graph.replay()
    return result


ways_to_run = pytest.mark.parametrize(
    "run",
    [_eager, _compiled, pytest.param(_captured, marks=pytest.mark.gpu)],
    ids=["eager", "compiled", "captured"],
)
