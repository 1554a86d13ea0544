"""`Rope` as a module: its arguments, its precision, and its life among PyTorch's tools."""

import copy
import json
import math
import pickle

import numpy
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from rope_jit import Rope, apply
from support.models import calls
from support.oracle import ladder

DYNAMIC = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1, 2, 2],
    "long_factor": [2, 3, 4, 5],
    "original_max_position_embeddings": 8,
    "factor": 4,
}
QWEN3 = {"model_type": "qwen3", "head_dim": 8, "rms_norm_eps": 0.5}


def turned(x, positions, frequencies, scale=1.0):
    """The half-split rotation of x [B, S, H, D] in fp64."""
    angles = torch.as_tensor(positions).cpu().double()[..., None, None] * frequencies
    z = torch.complex(*x.cpu().double().chunk(2, dim=-1)) * torch.exp(1j * angles) * scale
    return torch.cat([z.real, z.imag], dim=-1)


def assert_near(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "cast",
    [Rope.bfloat16, lambda rope: rope.to(torch.half), lambda rope: rope.type(torch.bfloat16)],
    ids=["bfloat16", "to", "type"],
)
def test_casts_autocast_and_tf32_round_nothing(cast, device, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    rope = cast(Rope(8)).to(device)
    probe = torch.tensor([1.0, 1, 1, 1, 0, 0, 0, 0], device=device).expand(1, 3, 1, 8)
    ids = torch.tensor([257, 131071, 2**31 - 1], device=device)
    with torch.autocast(device, torch.bfloat16):
        result = rope(probe, positions=ids)
    assert result[0, 0, 0, ::4].tolist() == pytest.approx([0.819306, -0.573357], abs=2e-6)
    assert_near(result, turned(probe, ids, ladder(4)), 4e-6)


@pytest.mark.parametrize(
    ("fields", "scale"), [({"mscale": 1, "mscale_all_dim": 1}, 1), ({}, 1.277259)]
)
def test_yarn_scale_follows_its_fields(fields, scale, device):
    scaling = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 64, **fields}
    x = torch.ones(1, 1, 1, 8, device=device)
    assert_near(Rope(8, scaling=scaling)(x), torch.full((1, 1, 1, 8), scale).double())


def expected_at(scaling, length):
    if scaling is DYNAMIC:
        return ladder(4, 1e4 * (2 * max(length, 8) / 8 - 1) ** (8 / 6)), 1
    factors = scaling["long_factor" if length > 8 else "short_factor"]
    return ladder(4) / torch.tensor(factors), math.sqrt(1 + math.log(4) / math.log(8))


@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
def test_scaling_follows_the_length_and_keeps_no_state(scaling, device):
    rope, x = Rope(8, scaling=scaling), torch.randn(1, 32, 2, 8, device=device)
    first = rope(x[:, :4])
    for length in (32, 8, 9):
        ids, last = torch.arange(length, device=device), x[:, length - 1 : length]
        expected = turned(x[:, :length], ids, *expected_at(scaling, length))
        assert_near(rope(x[:, :length]), expected)
        assert_near(rope(x[:, :length].transpose(1, 2), layout="bhsd").transpose(1, 2), expected)
        assert_near(rope(x[:, :length], positions=ids), expected)
        assert_near(rope(last, offset=length - 1), expected[:, -1:])
        assert_near(rope(last, offset=ids[-1:]), expected[:, -1:])
        assert_near(rope(x[:, :2], length=length), expected[:, :2])
    assert torch.equal(rope(x[:, :4]), first)


@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
def test_a_shard_needs_the_whole_length(scaling):
    rope, x = Rope(8, scaling=scaling), torch.randn(1, 16, 1, 8)
    with pytest.raises(ValueError, match="cu_seqlens does not show; pass length"):
        rope(x[0], cu_seqlens=torch.tensor([0, 16]))
    with pytest.raises(ValueError, match="token_offset does not show; pass length"):
        rope(x[:, :8], token_offset=0)
    shards = [rope(x[:, start : start + 8], token_offset=start, length=16) for start in (0, 8)]
    assert_near(torch.cat(shards, 1), turned(x, range(16), *expected_at(scaling, 16)))


def test_two_scales_are_chosen_by_the_ids(device):
    rope = Rope(8, scaling={**LONGROPE, "factor": None, "short_mscale": 2, "long_mscale": 3})
    x = torch.ones(2, 1, 8, device=device)
    for last, scale in ((7, 2), (8, 3)):
        assert rope(x, positions=torch.tensor([0, last], device=device))[0, 0, 0] == scale
        assert rope(x, length=last + 1)[0, 0, 0] == scale


def test_arrays_give_the_length_as_tensors_do():
    rope, x = Rope(8, scaling=DYNAMIC), torch.randn(1, 2, 1, 8)
    expected = turned(x, [30, 31], *expected_at(DYNAMIC, 32))
    assert_near(rope(x, offset=numpy.array([30])), expected)
    assert_near(rope(x, positions=numpy.array([30, 31])), expected)


def test_ids_that_may_be_axes_or_a_batch_are_refused():
    rope, x = Rope(8, split=(2, 1, 1), ladder="shared"), torch.randn(3, 5, 1, 8)
    ids = torch.arange(15).view(3, 5)
    with pytest.raises(ValueError, match=r"\[3, 1, 5\] for axes.*\[3, 3, 5\]"):
        rope(x, positions=ids)
    assert_near(rope(x, positions=ids.expand(3, 3, 5)), turned(x, ids, ladder(4)))
    assert torch.equal(rope(x, positions=ids[:, None])[:1], rope(x[:1], positions=ids))
    video = Rope(8, split=(2, 1, 1))  # It takes no text ids, so there is one reading.
    assert torch.equal(video(x, positions=ids), video(x, positions=ids[:, None]))


@pytest.mark.parametrize("grid", [(2, 2, 2), torch.tensor([[2, 2, 2]])], ids=["tuple", "tensor"])
def test_a_rope_of_one_axis_refuses_a_grid_of_three(grid):
    with pytest.raises(ValueError, match="the grid has 3 axes, but this Rope has one"):
        Rope(12)(torch.ones(1, 8, 1, 12), grid=grid)


def test_rope_and_apply_take_the_same_spellings():
    x, ids = torch.randn(1, 2, 1, 8), torch.tensor([[1, 2], [5, 7]])
    spelling = {"split": (2, 6), "interleaved": False, "pairing": "half"}
    rope = Rope(8, ladder="shared", **spelling)
    expected = turned(x, [1, 1], ids.T[:, None, [0, 1, 1, 1]] * ladder(4))
    assert_near(rope(x, positions=ids), expected)
    assert_near(apply(x, frequencies=ladder(4), positions=ids, **spelling), expected)


def test_latent_attention_takes_whole_heads_or_the_rotated_channels(device):
    rope = Rope.from_config({"model_type": "deepseek_v3", "rope_interleave": False})
    q = torch.randn(1, 3, 2, 192, device=device)
    expected = turned(q[..., 128:], range(3), ladder(32))
    assert_near(rope(q), torch.cat([q[..., :128].cpu(), expected], dim=-1))
    assert_near(rope(q.flatten(2), head_dim=192).view_as(q)[..., 128:], expected)
    assert_near(rope(q[..., 128:]), expected)
    with pytest.raises(ValueError, match="heads have 128 channels"):
        rope(q[..., :128])


def test_several_axes_need_coordinates_unless_they_share_a_ladder(device):
    x = torch.randn(1, 3, 1, 8, device=device)
    text = Rope(8, split=(2, 1, 1), ladder="shared")
    assert_near(text(x, offset=5), turned(x, [5, 6, 7], ladder(4)))
    video = Rope(8, split=(2, 2))
    with pytest.raises(ValueError, match="pass grid, or positions"):
        video(x)
    ids = torch.tensor([[4, 5, 6], [0, 0, 0]], dtype=torch.bfloat16, device=device)
    expected = turned(x, [4, 5, 6], torch.tensor([1, 0.01, 0, 0], dtype=torch.float64))
    assert_near(video(x, positions=ids), expected)
    assert_near(video(x, grid=(3, 1), origin=(4, 0)), expected)


def test_norm_and_cache_write_take_one_launch(device):
    rope = Rope.from_config(QWEN3)
    q, k, v = torch.randn(3, 1, 2, 2, 8, device=device)
    weight, caches = torch.rand(8, device=device), torch.zeros(2, 1, 5, 2, 8, device=device)
    before = calls(device)
    new_q, *_ = rope(
        *(q, k, v),
        offset=3,
        rotate=(True, True, False),
        norm_weight=weight,
        out=(None, caches[0, :, 3:], caches[1, :, 3:]),
    )
    assert calls(device) == before + 1
    for result, x in ((new_q, q), (caches[0, :, 3:], k)):
        normalised = x * (x.square().mean(-1, keepdim=True) + 0.5).rsqrt() * weight
        assert_near(result, turned(normalised, [3, 4], ladder(4)))
    assert torch.equal(caches[1, :, 3:], v)


def test_config_may_be_a_file_a_folder_or_a_dict(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"head_dim": 8}, "limit": math.inf}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    for source in (tmp_path, str(tmp_path / "config.json"), config):
        for name, theta in (
            ("sliding_attention", 1e4),
            ("full_attention", 1e6),
            ("text.full_attention", 1e6),
        ):
            assert_near(Rope.from_config(source, name).frequencies(), ladder(4, theta), 1e-15)


def test_overrides_supply_what_an_unknown_model_lacks():
    config = {"model_type": "novel", "head_dim": 8, "rope_scaling": {"type": "novel"}}
    overrides = {}
    for name, value in (("interleaved", True), ("scaling", "none"), ("theta", 16)):
        with pytest.raises(ValueError, match=f"Python: {name}="):
            Rope.from_config(config, **overrides)
        overrides[name] = value
    rope = Rope.from_config(config, **overrides)
    assert (rope.interleaved, rope.frequencies().tolist()) == (True, [1, 0.5, 0.25, 0.125])


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: Rope(64, rotary_dim=128), ValueError, "rotary_dim is 128"),
        (lambda: Rope("64"), TypeError, "head_dim is '64'"),
        (lambda: Rope(64, theta=math.nan), ValueError, "theta is nan"),
        (lambda: Rope(64, split=(8,) * 5), ValueError, "5 axes"),
        (lambda: Rope(64, ladder="steep"), ValueError, "ladder is 'steep'"),
        (lambda: Rope(64, scaling="yarn"), ValueError, "original_max_position_embeddings is miss"),
        (lambda: Rope.from_config("no/such/model"), OSError, "no/such/model"),
        (lambda: Rope.from_config(7), TypeError, "not int"),
        (lambda: Rope.from_config(QWEN3, thetta=5), TypeError, "thetta"),
        (lambda: Rope.from_config(QWEN3, "vision"), ValueError, "this model has text"),
        (lambda: Rope.from_config(QWEN3, "main"), ValueError, "this model has text"),
        (
            lambda: Rope.from_config({"model_type": "deepseek_v4"}, "indexer"),
            ValueError,
            "indexer is not supported",
        ),
    ],
)
def test_wrong_arguments_are_named(build, error, words):
    with pytest.raises(error, match=words):
        build()


def test_module_survives_meta_construction_copies_and_pickling(device):
    with torch.device("meta"):
        rope = Rope(8, theta=71)
        assert rope(torch.empty(1, 3, 2, 8)).is_meta
    with FakeTensorMode():
        assert rope(torch.empty(1, 3, 2, 8, device=device)).shape == (1, 3, 2, 8)
    rope.to_empty(device=device)
    assert not rope.state_dict()
    x = torch.randn(1, 3, 2, 8, device=device)
    for each in (rope, copy.deepcopy(rope), pickle.loads(pickle.dumps(rope))):
        assert_near(each(x), turned(x, range(3), ladder(4, 71)))


def test_training_may_follow_inference_mode(device):
    rope, x = Rope(8, theta=72), torch.randn(1, 3, 2, 8, device=device, requires_grad=True)
    with torch.inference_mode():
        rope(x.detach())
    rope(x).backward(x.detach())
    assert_near(x.grad, turned(x.detach(), [0, -1, -2], ladder(4, 72)))


def test_compiles_whole_from_a_cold_start_and_not_per_offset(device):
    local, far = Rope(8, theta=73), Rope(8, scaling=DYNAMIC)
    graphs = []

    def backend(graph, inputs):
        graphs.append(torch._dynamo.lookup_backend("aot_eager")(graph, inputs))
        return graphs[-1]

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def both(x, offset):
        return local(x, offset=offset), far(x, offset=offset)

    for tokens, offset in ((3, 20), (4, 30), (5, 1000)):
        x, ids = torch.randn(2, tokens, 2, 8, device=device), range(offset, offset + tokens)
        first, second = both(x, offset)
        assert_near(first, turned(x, ids, ladder(4, 73)))
        assert_near(second, turned(x, ids, *expected_at(DYNAMIC, offset + tokens)))
    assert len(graphs) == 1


def test_ropes_that_share_compiled_code_keep_their_own_frequencies(device):
    x = torch.randn(1, 3, 2, 8, device=device)
    for theta in (74, 75):
        compiled = torch.compile(Rope(8, theta=theta), fullgraph=True, backend="aot_eager")
        assert_near(compiled(x), turned(x, range(3), ladder(4, theta)))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_the_frequencies_and_leaves_eager_calls_right(device, strict):
    rope, x = Rope(8, theta=77), torch.randn(1, 3, 2, 8, device=device)
    for module in (torch.export.export(rope, (x,), strict=strict).module(), rope):
        assert_near(module(x), turned(x, range(3), ladder(4, 77)))


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
def test_cuda_graph_follows_its_positions_across_the_trained_length(scaling):
    rope, x = Rope(8, scaling=scaling).cuda(), torch.randn(1, 1, 2, 8, device="cuda")
    ids, graph = torch.tensor([1], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # An upload or a synchronisation would break the capture.
        result = rope(x, positions=ids)
    del rope
    for position in (30, 5):
        ids.fill_(position)
        graph.replay()
        assert_near(result, turned(x, [position], *expected_at(scaling, position + 1)))


@pytest.mark.gpu
def test_first_upload_inside_a_capture_is_refused():
    rope, x = Rope(8, theta=76), torch.randn(1, 1, 2, 8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = x * 2
        with pytest.raises(RuntimeError, match=r"rope\.to\(device\)"):
            rope(doubled)


def test_the_inverse_under_yarn_restores_the_rotated_channels_and_the_others():
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    rope, x = Rope(64, rotary_dim=32, scaling=scaling), torch.randn(1, 8, 4, 64)
    assert rope.scale == pytest.approx(1 + 0.1 * math.log(4))
    assert_near(rope(rope(x, offset=9), offset=9, inverse=True), x.double())


@pytest.mark.parametrize(
    "name", ["scale", "frequencies", "interleaved", "rotary_offset", "split", "round_robin"]
)
def test_a_call_cannot_replace_what_the_rope_sets(name):
    rope, x = Rope(8, split=(2, 2)), torch.randn(1, 4, 1, 8)
    with pytest.raises(TypeError, match=f"the Rope sets {name}"):
        rope(x, grid=(2, 2), **{name: 1})
    assert torch.equal(rope(x, grid=(2, 2), **{name: None}), rope(x, grid=(2, 2)))
