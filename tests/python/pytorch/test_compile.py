"""The operators under torch.compile, torch.export and opcheck."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from rope_jit import apply
from rope_jit._torch.schema import encode
from rope_jit.compat import wan
from support.oracle import angle_table, assert_within_bound, grid_angles, polar, rms_norm, rotate


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["apply", "apply_norm", "apply_into", "backward"])
def test_opcheck(name, device):
    q, k = (torch.randn(2, 4, heads, 8, device=device) for heads in (4, 2))
    options = {"angles": angle_table(8, 4, device), "offset": 2, "interleaved": True}
    norm = {**options, "norm": "per_head", "norm_weight": torch.rand(8, device=device)}
    operators = torch.ops.rope_jit
    if name == "backward":
        call = operators.backward.default, ([q + 1, k + 1], [q, k], True, *encode(norm))
    elif name == "apply_into":
        call = operators.apply_into.default, ([q, k + 1], [None, k], *encode(options))
    else:
        norm["norm_weight"].requires_grad_()
        chosen = norm if name == "apply_norm" else {**options, "out_heads": 4}
        call = operators.apply.default, ([q.requires_grad_(), k.requires_grad_()], *encode(chosen))
    assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def test_start_frames_lengths_and_host_grids_share_one_graph(device):
    table = angle_table(40, 6, device)
    counter = CompileCounterWithBackend("aot_eager")
    rope = torch.compile(
        wan.causal_rope_apply_triton, backend=counter, fullgraph=True, dynamic=True
    )
    for start, frames in [(0, 3), (1, 2), (7, 3), (30, 5)]:
        grids = [(frames, 2, 2), (1, 3, 2)]
        x = torch.randn(2, 4 * frames + 1, 5, 12, device=device)
        expected = rotate(x.double(), grid_angles(table, grids, x.shape[1], (start, 0, 0)), True)
        assert_within_bound(rope(x, torch.tensor(grids), polar(table), start), expected)
    assert counter.frame_count == 1
    with pytest.raises(ValueError, match="40 rows"):
        rope(x, torch.tensor(grids), polar(table), 39)


@pytest.mark.parametrize("views_are_inputs", [False, True])
def test_inductor_rotates_views_of_one_buffer_in_place(device, views_are_inputs):
    angles = angle_table(4, 4, device)
    table = polar(angles)
    qkv = torch.randn(4, 3, 2, 8, device=device)
    expected = qkv.clone()

    def of_views(q, k):
        apply(q, k, table=table, inplace=True)

    of_views(expected[:, 0], expected[:, 1])
    assert not torch.equal(qkv, expected)
    if views_are_inputs:
        torch.compile(of_views, fullgraph=True)(qkv[:, 0], qkv[:, 1])
    else:
        torch.compile(lambda x: of_views(x[:, 0], x[:, 1]), fullgraph=True)(qkv)
    assert torch.equal(qkv, expected)


def test_inductor_trains_through_a_norm_with_a_host_grid(device):
    table, grids = angle_table(8, 6, device), [(2, 2, 2)]
    x = torch.randn(1, 8, 2, 12, device=device, requires_grad=True)
    weight = torch.rand(12, device=device, requires_grad=True)
    options = {"angles": table, "grid": torch.tensor(grids), "norm": "per_head", "norm_eps": 0.1}
    y = torch.compile(lambda: apply(x, norm_weight=weight, **options), fullgraph=True)()
    exact = x.double(), weight.double()
    expected = rotate(rms_norm(*exact, eps=0.1), grid_angles(table, grids, 8))
    assert_within_bound(y, expected, 2.0**-19)
    grad = torch.randn_like(y)
    wanted = torch.autograd.grad(expected, exact, grad.double())
    for actual, formula in zip(torch.autograd.grad(y, (x, weight), grad), wanted, strict=True):
        assert_within_bound(actual, formula, 2.0**-17)


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="needs PyTorch 2.8")
def test_a_host_grid_beside_other_devices_is_kept_out_of_cuda_graphs():
    x, angles = torch.empty(1, 8, 2, 12, device="meta"), torch.empty(4, 6, device="meta")
    counter = CompileCounterWithBackend("aot_eager")
    rope = torch.compile(lambda g: apply(x, angles=angles, grid=g), backend=counter, fullgraph=True)
    assert rope(torch.tensor([[2, 2, 2]])).shape == x.shape
    tags = [
        tag for node in counter.graphs[0].graph.nodes for tag in getattr(node.target, "tags", ())
    ]
    assert torch.Tag.cudagraph_unsafe in tags


def test_slots_and_fp8_compile(device):
    angles, slots = angle_table(4, 4, device), torch.tensor([5, -1, 0, 2], device=device)
    q, k = torch.randn(2, 4, 2, 8, device=device)

    def step(cache):
        options = {"out": (None, cache), "to_slots": (False, True), "out_scale": (None, 0.5)}
        return apply(q, k, angles=angles, slots=slots, **options)[0]

    eager, compiled = (torch.zeros(6, 2, 8, device=device).to(torch.float8_e4m3fn) for _ in "ab")
    y = torch.compile(step, fullgraph=True, backend="aot_eager")(compiled)
    assert torch.equal(y, step(eager))
    assert torch.equal(compiled.float(), eager.float())


def test_export_keeps_the_operator_and_a_dynamic_length():
    angles = angle_table(64, 4)

    class Model(torch.nn.Module):
        def forward(self, x):
            return apply(x, angles=angles)

    example = torch.randn(2, 5, 3, 8, requires_grad=True)
    shapes = ({1: torch.export.Dim("tokens", max=64)},)
    program = torch.export.export(Model(), (example,), dynamic_shapes=shapes, strict=False)
    assert "rope_jit.apply" in program.graph_module.code
    x = torch.randn(2, 9, 3, 8)
    assert_within_bound(program.module()(x), rotate(x.double(), angles[:9]), 2.0**-19)


@pytest.mark.gpu
def test_the_compilers_cuda_graphs_do_not_freeze_a_host_grid():
    table = angle_table(8, 6, "cuda")
    freqs, x = polar(table), torch.randn(1, 12, 2, 12, device="cuda")
    rope = torch.compile(
        lambda t, grids: wan.rope_apply(t * 2, grids, freqs) * 2, mode="reduce-overhead"
    )
    for grid in [(2, 2, 3), (2, 2, 3), (2, 2, 3), (3, 4, 1)]:
        expected = rotate(4 * x.double(), grid_angles(table, [grid], 12), True)
        assert_within_bound(rope(x, torch.tensor([grid])), expected)
