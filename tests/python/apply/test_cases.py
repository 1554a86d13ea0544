"""Every option and every drop-in against its formula, in every way that PyTorch can run it."""

import pytest
import torch

from support.cases import CASES
from support.cases.case import as_tuple
from support.oracle import engine_calls

pytestmark = pytest.mark.parametrize("name", CASES)

# Without gradients only calls that write existing tensors compile to something else.
WRITING = (
    "one_buffer",
    "cache_slices",
    "lightllm",
    "flash_attn_qkv",
    "vllm",
    "flashinfer_ids",
    "sglang",
    "comfy_longer",
)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_values_and_gradients_match_the_formula(name, device, dtype):
    case = CASES[name](device)
    for requires_grad in (False, True):
        inputs = case.inputs(device, dtype, requires_grad)
        before = engine_calls()
        outputs = case.ours(*inputs)
        assert engine_calls() - before == case.calls
        case.check(inputs, outputs)


def test_second_derivatives_match_the_formula(name, device):
    case = CASES[name](device)
    inputs = case.inputs(device, requires_grad=True)

    def second_derivatives(function, tensors):
        loss = sum(y.sin().sum() for y in as_tuple(function(*tensors)))
        first = torch.autograd.grad(loss, tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), tensors)

    expected = second_derivatives(case.formula, [x.double() for x in inputs])
    for actual, wanted in zip(second_derivatives(case.ours, inputs), expected, strict=True):
        assert (actual - wanted).abs().max() <= 1e-4 * wanted.abs().max()


def test_compiles_whole_with_dynamic_shapes(name, device):
    torch.compiler.reset()
    case = CASES[name](device)
    compiled = torch.compile(case.ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for requires_grad in (True, False) if any(part in name for part in WRITING) else (True,):
        inputs = case.inputs(device, requires_grad=requires_grad)
        case.check(inputs, compiled(*inputs))


def test_meta_tensors_get_the_shapes_and_strides_of_real_ones(name):
    def layouts(case, inputs):
        return [(y.shape, y.stride(), y.dtype) for y in as_tuple(case.ours(*inputs))]

    real, meta = CASES[name]("cpu"), CASES[name]("meta")
    assert layouts(meta, meta.inputs("meta")) == layouts(real, real.inputs("cpu"))


@pytest.mark.gpu
def test_a_captured_call_replays_on_new_values(name):
    case = CASES[name]("cuda")
    inputs = case.inputs("cuda", torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = case.ours(*inputs)
    for x in inputs:
        x.normal_()
    graph.replay()
    case.check(inputs, outputs)
