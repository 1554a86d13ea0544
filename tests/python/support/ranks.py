"""One of four processes on gloo, which compares sharded calls with the whole one."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rope_jit
from rope_jit import apply
from support import stand_ins
from support.models import calls
from support.small_models import decoder
from support.versions import IS_OLDEST

B, S, H, D = 4, 7, 4, 12  # The tokens do not divide evenly.
BATCH, TOKENS, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def placings():
    angles = torch.randn(30, D // 2)
    return [
        {"angles": angles, "offset": 3},
        {"angles": angles, "offset": torch.arange(B)},
        {"angles": angles, "positions": torch.randint(30, (B, S))},
        {"angles": angles, "positions": torch.randint(30, (2, B, S)), "split": (2, 4)},
        {"angles": angles, "grid": torch.tensor([[1, 2, 3], [2, 1, 2]] * 2), "origin": (5, 0, 0)},
        {"angles": angles, "token_range": (2, 6)},
        {"angles": torch.randn(B, S, H, D // 2)},
    ]


def check_calls(mesh):
    for placements in [(BATCH, TOKENS), (TOKENS, HEADS), (TOKENS, TOKENS), (HEADS, WHOLE)]:
        for options in placings():
            x, weight = torch.randn(B, S, H, D).requires_grad_(), torch.rand(D).requires_grad_()
            expected = apply(x, **options, norm="per_head", norm_weight=weight)
            part, own = distribute_tensor(x, mesh, placements), distribute_tensor(weight, mesh)
            with CommDebugMode() as traffic:
                y = apply(part, **options, norm="per_head", norm_weight=own)
            assert (traffic.get_total_counts(), y.placements) == (0, placements)
            assert_same(y.full_tensor(), expected)
            ours = torch.autograd.grad(y, (part, own), y.detach().cos())
            theirs = torch.autograd.grad(expected, (x, weight), expected.detach().cos())
            assert_same([each.full_tensor() for each in ours], list(theirs))

            with torch.no_grad():
                apply(part, **options, inplace=True)
                assert_same(part.full_tensor(), apply(x, **options))


def check_empty_shards(mesh):
    """Of one sample, token or head, the second rank has nothing."""
    for dim, placing in itertools.product(range(3), (0, 2)):
        options = placings()[placing]
        x = torch.randn(B, S, H, D).narrow(dim, 0, 1).clone().requires_grad_()
        if "positions" in options and dim < 2:
            options["positions"] = options["positions"].narrow(dim, 0, 1)
        for more in [{"pairing": "interleaved_to_half"}, {"norm": "per_head"}]:
            part, expected = (
                distribute_tensor(x, mesh, (Shard(dim), WHOLE)),
                apply(x, **options, **more),
            )
            y = apply(part, **options, **more)
            assert_same(y.full_tensor(), expected)
            (ours,) = torch.autograd.grad(y, part, y.detach().cos())
            assert_same(
                ours.full_tensor(), *torch.autograd.grad(expected, x, expected.detach().cos())
            )


def check_sharded_options(mesh):
    x, angles, ids = torch.randn(B, S, H, D), torch.randn(B, S, D // 2), torch.randint(S, (B, S))
    part, rows, own_ids = (distribute_tensor(t, mesh, (BATCH, TOKENS)) for t in (x, angles, ids))
    assert_same(apply(part, angles=rows).full_tensor(), apply(x, angles=angles))
    by_ids = apply(part, angles=angles, positions=own_ids)
    assert_same(by_ids.full_tensor(), apply(x, angles=angles, positions=ids))
    compiled = torch.compile(lambda t: apply(t, angles=angles), fullgraph=True, backend="aot_eager")
    assert_same(compiled(part).full_tensor(), apply(x, angles=angles))

    packed, bounds = distribute_tensor(x[0], mesh, (Shard(0), WHOLE)), torch.tensor([0, 2, S])
    by_bounds = apply(packed, angles=angles[0], cu_seqlens=bounds)
    assert_same(by_bounds.full_tensor(), apply(x[0], angles=angles[0], cu_seqlens=bounds))
    rope = rope_jit.Rope(D)
    assert_same(rope(part, offset=9).full_tensor(), rope(x, offset=9))

    by_heads = distribute_tensor(x, mesh, (HEADS, WHOLE))
    for message, tensor, options in [
        ("heads are sharded", by_heads, {"norm": "across_heads"}),
        ("batch, tokens or heads", distribute_tensor(x, mesh, (Shard(3), WHOLE)), {}),
        ("batch, tokens or heads", type(part).from_local(x, mesh, (Partial(), WHOLE)), {}),
        ("make it a DTensor", part, {"angles": angles.clone().requires_grad_()}),
        ("replicate it", by_heads, {"angles": rows}),
        ("offset cannot be given", part, {"angles": rows, "offset": 1}),
        ("must be DTensors", x, {"angles": rows}),
    ]:
        with pytest.raises(ValueError, match=message):
            apply(tensor, **{"angles": angles} | options)


def check_models(mesh):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    for family, first in itertools.product(("llama", "qwen3"), (True, False)):
        model, inputs = decoder(family, **heads)
        whole = copy.deepcopy(model)
        report = rope_jit.patch(model) if first else None
        plan = {f"layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        parallelize_module(
            model, mesh["model"], plan | {"layers.*.self_attn.o_proj": RowwiseParallel()}
        )
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh["data"])
        report = report or rope_jit.patch(model)
        before = calls("cpu")
        output, expected = model(**inputs)[0], whole(**inputs)[0]
        assert (calls("cpu") - before, "fused" in repr(report)) == (2, family == "qwen3"), report
        assert_same(output, expected)
        for each in (output, expected):
            each.sin().sum().backward()
        ours, theirs = (each.layers[0].self_attn.q_proj.weight.grad for each in (model, whole))
        assert_same(ours.full_tensor(), theirs)


class Rotates(stand_ins.TextAttention):
    def forward(self, q, cos, sin):
        return self.turn(self.first(q), cos, sin)


def check_a_patched_layer_on_dtensors(mesh):
    layer, q, tables = Rotates(), torch.randn(B, S, H, D), torch.randn(2, S, 1, D)
    expected = layer(q, *tables)
    layer.first.gain = torch.nn.Parameter(distribute_tensor(layer.first.gain, mesh))
    given = (
        distribute_tensor(q, mesh, (BATCH, HEADS)),
        *(distribute_tensor(t, mesh) for t in tables),
    )
    report = rope_jit.patch(layer)
    for _ in range(3):
        with torch.no_grad():
            assert_same(layer(*given).full_tensor(), expected)
    assert "fused" in report.replaced[""]


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    torch.manual_seed(0)
    check_calls(mesh)
    check_empty_shards(mesh)
    check_sharded_options(mesh)
    if not IS_OLDEST:  # Its `fully_shard` needs a GPU.
        check_models(mesh)
    check_a_patched_layer_on_dtensors(mesh)
    dist.destroy_process_group()
