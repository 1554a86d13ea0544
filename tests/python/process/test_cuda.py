"""Streams, graphs, threads and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rope_jit
from rope_jit import apply
from rope_jit.compat import diffusers, wan
from support.oracle import angle_table, assert_within_bound, grid_angles, polar, rotate

pytestmark = pytest.mark.gpu


def sample(device="cuda"):
    angles, x = angle_table(8, 4, device), torch.randn(2, 8, 3, 8, device=device)
    return x, polar(angles), rotate(x.double(), angles)


def test_the_launch_waits_its_turn_on_the_current_stream():
    x, table, expected = sample()
    late = torch.zeros_like(x)
    apply(late, table=table)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = apply(late.copy_(x), table=table)
    torch.cuda.synchronize()
    assert_within_bound(y, expected)


def test_a_warm_call_with_a_host_grid_does_not_wait_for_the_gpu():
    x, table, _ = sample()
    grids = torch.tensor([[2, 2, 2], [1, 2, 3]])
    wan.causal_rope_apply_triton(x, grids, table, 1)
    torch.cuda._sleep(1_000_000_000)
    wan.causal_rope_apply_triton(x, grids, table, 2)
    assert not torch.cuda.current_stream().query()


def test_a_replay_reads_positions_anew():
    x, table, _ = sample()
    offset, graph = torch.zeros(1, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = apply(x[:, :3], table=table, offset=offset)
    offset.fill_(5)
    graph.replay()
    assert_within_bound(y, rotate(x[:, :3].double(), angle_table(8, 4, "cuda")[5:]))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_table_on_the_cpu_is_uploaded_only_where_the_original_does_and_never_in_a_capture():
    x, table, _ = sample()
    grids, on_cpu, cos = torch.tensor([[2, 2, 2]]), table.cpu(), torch.rand(8, 8)
    y = wan.causal_rope_apply_triton(x, grids, on_cpu)
    assert torch.equal(y, wan.causal_rope_apply_triton(x, grids, table))
    y = diffusers.apply_rotary_emb(x, (cos, cos), sequence_dim=1)
    assert torch.equal(y, diffusers.apply_rotary_emb(x, (cos.cuda(),) * 2, sequence_dim=1))
    with pytest.raises(ValueError, match="table"):
        apply(x, table=on_cpu)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="on the CPU"):
        wan.causal_rope_apply_triton(x, grids, on_cpu)


def test_new_threads_need_no_context():
    x, table, expected = sample()
    outputs = torch.empty(8, *x.shape, device="cuda").unbind()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda out: apply(x, table=table, out=out), outputs))
    for y in outputs:
        assert_within_bound(y, expected)


def test_lengths_and_start_frames_compile_nothing_new():
    angles = angle_table(1024, 6, "cuda")
    table, x = polar(angles), torch.randn(1, 2000, 2, 12, device="cuda")
    before = rope_jit.statistics()
    for length in range(1, 2001):
        place = {"grid": (2, 30, 30), "origin": (length // 2, 0, 0), "token_offset": 0}
        y = apply(x[:, :length], table=table, **place)
    after = rope_jit.statistics()
    assert after.compiles - before.compiles <= 4
    assert after.tunings == before.tunings
    assert_within_bound(
        y, rotate(x.double(), grid_angles(angles, [(2, 30, 30)], 2000, (1000, 0, 0)))
    )


def test_the_tensors_device_is_used_and_the_current_one_kept():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    x, table, expected = sample("cuda:1")
    assert_within_bound(apply(x, table=table), expected)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="table"):
        apply(x, table=table.to("cuda:0"))
