"""Inductor's other ways to run a graph: ahead of time, from C++, and with no operator at all."""

import pytest
import torch

from rope_jit import apply, patch
from rope_jit._internals import dynamo_feeds_inductor
from support.models import calls
from support.versions import COMPILES_PATCHES, not_on_oldest

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Layer(torch.nn.Module):
    def forward(self, q, k, cos, sin, weight):
        tables, norm = {"cos": cos, "sin": sin}, {"norm": "per_head", "norm_weight": weight}
        q, k = apply(q * 2, k, **tables, **norm, offset=3, norm_eps=0.1)
        apply(k, **tables, inplace=True)
        return apply(q, **tables) + 1, k


def layer_inputs(device, tokens):
    shapes = (1, tokens, 4, 16), (1, tokens, 2, 16), (600, 8), (600, 8), (16,)
    return tuple(torch.randn(shape, device=device) for shape in shapes)


def test_an_aotinductor_package_runs_in_a_new_process(device, tmp_path, run_python):
    tokens = {1: torch.export.Dim("tokens", max=512)}
    program = torch.export.export(
        Layer(), layer_inputs(device, 300), dynamic_shapes=(tokens, tokens, None, None, None)
    )
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "layer.pt2"))
    inputs = layer_inputs(device, 200)
    torch.save((inputs, Layer()(*inputs)), tmp_path / "call.pt")
    run_python(
        f"""
        import torch
        import torch._inductor.codecache
        import rope_jit
        from support.models import calls

        inputs, expected = torch.load("call.pt")
        layer = torch._inductor.aoti_load_package("layer.pt2")
        torch.testing.assert_close(layer(*inputs), expected)
        assert calls("{device}") == 3
        """
    )


@not_on_oldest("cannot call an operator without a result from C++")
def test_a_cpp_wrapper_runs_the_operator(device):
    inputs = layer_inputs(device, 300)
    compiled = torch.compile(Layer(), fullgraph=True, options={"cpp_wrapper": True})
    expected, before = Layer()(*inputs), calls(device)
    torch.testing.assert_close(compiled(*inputs), expected)
    assert calls(device) == before + 3


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "launches"), [(1, 1), (300, 3)])
def test_inductor_does_the_work_of_a_few_tokens_itself(tokens, launches):
    inputs = layer_inputs("cuda", tokens)
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=False)
    expected, before = Layer()(*inputs), calls("cuda")
    torch.testing.assert_close(compiled(*inputs), expected)
    assert calls("cuda") == before + launches


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.skipif(not COMPILES_PATCHES, reason="only a compiled patch asks")
def test_only_inductor_is_taken_for_inductor():
    def choose(x):
        return x if dynamo_feeds_inductor() else x.T

    x = torch.zeros(1, 2)
    for backend, shape in (("inductor", (1, 2)), ("aot_eager", (2, 1))):
        torch.compiler.reset()
        assert torch.compile(choose, backend=backend, fullgraph=True)(x).shape == shape


@pytest.mark.gpu
@torch.no_grad()
def test_a_patched_layer_of_few_elements_is_left_to_inductor():
    from support.small_models import decoder

    model, inputs = decoder("qwen3", num_hidden_layers=1, use_cache=False)
    model, ids = model.cuda().eval(), inputs["input_ids"].cuda().repeat(1, 20)
    expected = model(ids)[0]
    patch(model)
    before = calls("cuda")
    torch.testing.assert_close(torch.compile(model)(ids)[0], expected, atol=1e-4, rtol=1e-4)
    assert calls("cuda") == before
