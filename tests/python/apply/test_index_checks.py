"""An index that misses stops the job: on the host with an error, on a GPU with an assertion."""

import pytest
import torch

from rope_jit import apply
from rope_jit.compat import flash_attn, transformers
from support.oracle import angle_table, assert_within_bound, per_channel, rotate
from support.versions import not_on_oldest

# Four tokens, a table of six rows, and a cache of three pages of two rows.
MISSES = [
    ({"positions": [0, -1, 6, 5]}, "positions: token 2 .* position 6, but the table has 6 rows"),
    ({"positions": [0, 1, -2, 5]}, "positions: token 2 .* position -2"),
    ({"offset": [3]}, "offset: token 3 .* position 6, but the table has 6 rows"),
    ({"cu_seqlens": [2, 2]}, "cu_seqlens: entry 0 is 2, but must be 0 to 0"),
    ({"cu_seqlens": [0, 3, 2]}, "cu_seqlens: entry 2 is 2, but must be 3 to 4"),
    ({"cu_seqlens": [0, 5]}, "cu_seqlens: entry 1 is 5, but must be 0 to 4"),
    ({"grid": [[5]]}, "grid: sample 0 has 5 cells, but the tensors have 4 tokens"),
    ({"slots": [0, 1, 6, 2]}, "slots: token 2 .* slot 6, but the cache has 6 rows"),
    ({"slots": [0, 1, 2, 3], "page_table": [[1]]}, "slots: token 2 .* have 2 rows"),
    ({"slots": [0, 1, 2, 3], "page_table": [[1, 3]]}, "page_table: entry 1 .* page 3, but"),
]
POSITIONS = [indices for indices, _ in MISSES if "slots" not in indices]


def call_with(indices, device):
    options = {name: torch.tensor(values, device=device) for name, values in indices.items()}
    out = torch.zeros((3, 2, 1, 4) if "slots" in indices else (4, 1, 4), device=device)
    angles = angle_table(6, 2, device).float()
    return torch.ones(4, 1, 4, device=device), {"angles": angles, "out": out, **options}


@pytest.mark.parametrize(("indices", "message"), MISSES)
def test_the_host_refuses_before_it_writes(indices, message):
    x, options = call_with(indices, "cpu")
    with pytest.raises(ValueError, match=message):
        apply(x, **options)
    assert not options["out"].any()


@pytest.mark.parametrize("indices", POSITIONS)
def test_the_formula_stops_too(indices):
    x, options = call_with(indices, "cpu")
    del options["out"]
    with pytest.raises(RuntimeError, match=r"out of bounds|cu_seqlens must|grid has"):
        torch.vmap(lambda each: apply(each, **options))(x[None])
    options["angles"].requires_grad_()
    with pytest.raises(ValueError, match=f"{next(iter(indices))}: "):
        apply(x, **options)


@not_on_oldest("cannot assert within a vmap")
def test_indices_that_differ_within_a_vmap_are_checked():
    x, angles = torch.ones(4, 1, 4), angle_table(6, 2)
    rope = torch.vmap(lambda bounds: apply(x, angles=angles, cu_seqlens=bounds))
    bounds = torch.tensor([[0, 1, 4], [0, 3, 2]])
    torch.testing.assert_close(rope(bounds[:1])[0], apply(x, angles=angles, cu_seqlens=bounds[0]))
    with pytest.raises(RuntimeError, match="cu_seqlens must ascend"):
        rope(bounds)


def test_flash_attn_stops_where_its_original_would_skip_a_token():
    cos = torch.ones(6, 2)
    with pytest.raises(ValueError, match=r"offset: .* position 6"):
        flash_attn.apply_rotary(torch.ones(1, 4, 1, 4), cos, cos, torch.tensor([3]))


def test_transformers_counts_negative_ids_from_the_end(device):
    x, angles = torch.randn(1, 3, 2, 8, device=device), angle_table(6, 4, device)
    tables = per_channel(angles.cos(), False), per_channel(angles.sin(), False)
    ids = torch.tensor([[-1, -6, 2]], device=device)
    y, _ = transformers.apply_rotary_pos_emb(x, x, *tables, ids, unsqueeze_dim=2)
    assert_within_bound(y, rotate(x.double(), angles[[5, 0, 2]]))


@pytest.mark.gpu
def test_the_check_makes_a_miss_on_a_gpu_an_error_that_can_be_caught(run_python):
    source = """
        import pytest
        import torch
        from rope_jit import apply
        from test_index_checks import MISSES, call_with

        for indices, message in MISSES:
            x, options = call_with(indices, "cuda")
            with pytest.raises(ValueError, match=message):
                apply(x, **options)
            assert not options["out"].any()
        """
    run_python(source, ROPE_JIT_CHECK="1")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("graph", ["positions", "token 2 of sample 0 is at position 9, but the table has 6 rows"]),
        ("inductor", ["index out of bounds", "< 6"]),
    ],
)
def test_a_miss_in_a_graph_is_a_device_side_assertion(run_python, way, words):
    source = """
        import os
        import pytest
        import torch
        from rope_jit import apply

        x, angles = torch.ones(4, 1, 4, device="cuda"), torch.rand(6, 2, device="cuda")
        ids, graph = torch.tensor([0, -1, 2, 5], device="cuda"), torch.cuda.CUDAGraph()
        rope = lambda: apply(x, angles=angles, positions=ids)
        if os.environ["WAY"] == "graph":
            with torch.cuda.graph(graph):
                rope()
        step = graph.replay if os.environ["WAY"] == "graph" else torch.compile(rope, fullgraph=True)
        step()
        torch.cuda.synchronize()
        ids[2] = 9
        step()
        with pytest.raises(RuntimeError, match="device-side assert"):
            torch.cuda.synchronize()
        os._exit(0)
        """
    printed = run_python(source, WAY=way).stderr
    assert [word for word in words if word not in printed] == [], printed
