"""`Rope.shift`: keys that move must be the keys that would have been written there."""

import pytest
import torch

from rope_jit import Rope
from support.oracle import (
    SINE_OR_NORM_SLACK,
    assert_within_bound,
    hadamard,
    rotate,
    rotate_channels,
)
from support.smollm import load_smollm

FP8 = torch.float8_e4m3fn
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
DYNAMIC = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 4}
DEEPSEEK = {"model_type": "deepseek_v3", "kv_lora_rank": 512}


def close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-5)


def turned(rope, x, by):
    """[..., rows, heads, head_dim] in fp64, moved by a number or by one for each row."""
    angles = torch.as_tensor(by, device=x.device)[..., None] * rope.frequencies().to(x.device)
    return rotate(x.double(), angles, rope.interleaved, rope.rotary_offset)


def bits(x):
    return x.contiguous().view(torch.uint8)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"scaling": YARN},
        {"rotary_dim": 16, "rotary_offset": 8, "interleaved": True},
        {"pairing": "interleaved_to_half"},
        {"pairing": "half_to_interleaved"},
        {"pairing": "half_by_axis", "split": (4, 12), "ladder": "shared"},
    ],
)
@pytest.mark.parametrize("per_row", [False, True])
def test_shifted_keys_are_those_of_the_new_positions(device, arguments, per_row):
    rope, x = Rope(32, **arguments), torch.randn(2, 3, 5, 32, device=device)
    ids = torch.arange(900, 905, device=device)
    by = torch.randint(-900, 900, (5,), device=device) if per_row else -700
    keys = rope(x, positions=ids, layout="bhsd")
    assert rope.shift(keys, by, layout="bhsd") is None
    close(keys, rope(x, positions=ids + by, layout="bhsd"))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_slots_choose_rows_of_every_layer_and_others_keep_their_bits(device, layout):
    rope, slots = Rope(32, rotary_dim=16), torch.tensor([7, -1, 0, 10], device=device)
    by = torch.tensor([3, 4, -5, 60000], device=device)
    # K and V are the halves of one tensor, and the last layers have other heads.
    wholes = [torch.randn(3, 4, 2 + layer // 8, 64, device=device).half() for layer in range(10)]
    before = [whole.clone() for whole in wholes]
    caches = [whole[..., :32] for whole in wholes]
    caches = [x.transpose(1, 2) for x in caches] if layout == "bhsd" else caches
    rope.shift(caches, by, slots=slots, cache_layout=layout)
    chosen = slots[slots >= 0]
    for old, new in zip(before, wholes, strict=True):
        old_rows, new_rows = old.flatten(0, 1), new.flatten(0, 1)
        expected = turned(rope, old_rows[chosen], by[slots >= 0])
        assert_within_bound(new_rows[chosen], expected, SINE_OR_NORM_SLACK)
        old_rows[chosen, :, :16] = new_rows[chosen, :, :16]
        assert torch.equal(bits(old), bits(new))


@pytest.mark.parametrize("packed", [False, True])
def test_a_page_table_serves_both_kinds_of_slots(device, packed):
    rope, cache = Rope(16), torch.randn(6, 2, 1, 16, device=device)
    table = torch.tensor([[4, 1], [0, 5]], device=device)
    slots = torch.tensor([[1, 2, 3]] * 2, device=device)
    by, pages = torch.tensor([[-1], [9]], device=device), {"page_table": table}
    expected = cache.clone()
    moved = turned(rope, cache[table].flatten(1, 2)[:, 1:], by).float()
    expected.view(12, 1, 16)[torch.tensor([[8, 9, 2], [0, 1, 10]])] = moved
    if packed:
        slots, by = slots.flatten(), by.repeat_interleave(3)
        pages["sequence_ids"] = torch.arange(6, device=device) // 3
    rope.shift(cache, by, slots=slots, out_slots=slots - 1, **pages)
    close(cache, expected)


@pytest.mark.parametrize("by_slots", [False, True])
def test_a_rolling_window_is_a_gather_and_then_a_scatter(device, by_slots):
    rope, rows = Rope(64), 3000 if device == "cuda" else 20
    caches = list(torch.randn(8, 1, rows, 2, 64, device=device))
    rotates = [True, False] * 4
    expected = [x.clone() for x in caches]
    for x, is_key in zip(expected, rotates, strict=True):
        x[:, 3:] = turned(rope, x[:, :-3], 3) if is_key else x[:, :-3].clone()
    if by_slots:
        slots = torch.arange(rows - 3, device=device)
        rope.shift(caches, 3, slots=slots, out_slots=slots + 3, rotate=rotates)
    else:
        older, newer = [x[:, :-3] for x in caches], [x[:, 3:] for x in caches]
        rope.shift(older, 3, out=newer, rotate=rotates)
    close(caches, expected)


def test_a_copy_skips_a_row_if_either_slot_is_negative(device):
    rope, cache = Rope(16), torch.randn(5, 2, 16, device=device)
    slots, out_slots = torch.tensor([[0, -1, 2, 0], [1, 3, -1, 0]], device=device)
    expected = cache.clone()
    expected[:2] = turned(rope, cache[0:1], 5)
    rope.shift(cache, 5, slots=slots, out_slots=out_slots)
    close(cache, expected)


def test_out_leaves_the_original_keys(device):
    rope, keys = Rope(16), torch.randn(3, 2, 16, device=device)
    cache, original = torch.zeros(2, 4, 32, device=device), keys.clone()
    out_slots = torch.tensor([6, 1, 2], device=device)
    rope.shift(keys.flatten(1), 40, out=cache, out_slots=out_slots, head_dim=16)
    close(cache.view(8, 2, 16)[out_slots], turned(rope, keys, 40).float())
    assert torch.equal(keys, original)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2, torch.int8])
def test_a_static_scale_stays(device, dtype):
    rope, scale = Rope(32, rotary_dim=16), torch.tensor([0.05, 0.1], device=device)
    keys = rope(torch.randn(9, 2, 32, device=device), out_dtype=dtype, out_scale=scale)
    expected = turned(rope, keys, 77)
    rope.shift(keys, 77, out_scale=scale)
    if dtype == torch.int8:
        assert (keys - expected).abs().max() < 0.501
    else:
        assert_within_bound(keys, expected, SINE_OR_NORM_SLACK)


@pytest.mark.parametrize("moves", [False, True])
def test_only_blocks_that_rotate_get_new_dynamic_scales(device, moves):
    rope, scales = Rope(64, rotary_dim=24), torch.empty(9, 2, 4, device=device)
    x = torch.randn(9, 2, 64, device=device)
    keys = rope(x, out_dtype=torch.int8, dynamic_scale=scales)
    scales[..., 2:] *= 3  # No shift would find these again.
    order = torch.arange(9, device=device).roll(2 * moves)
    old_keys, old_scales = keys[order], scales[order]
    rows = {"slots": order, "out_slots": torch.arange(9, device=device)} if moves else {}
    rope.shift(keys, 77, dynamic_scale=scales, **rows)
    expected = turned(rope, old_keys * old_scales.repeat_interleave(16, -1), 77)
    largest = expected.unflatten(-1, (4, 16)).abs().amax(-1).float()
    torch.testing.assert_close(scales[..., :2], largest[..., :2] / 127)
    assert (keys - expected / scales.repeat_interleave(16, -1)).abs().max() < 0.501
    assert torch.equal(keys[..., 32:], old_keys[..., 32:])
    assert torch.equal(scales[..., 2:], old_scales[..., 2:])


def test_a_latent_row_needs_no_dimension_of_heads(device):
    rope, cache = Rope.from_config(DEEPSEEK), torch.randn(3, 4, 576, device=device)
    expected = cache.clone()
    angles = 9 * rope.frequencies().to(device)
    expected[1, 2] = rotate(cache[1, 2:3].double(), angles, rope.interleaved, 512)
    rope.shift(cache, 9, slots=torch.tensor([6], device=device))
    close(cache, expected)
    with pytest.raises(ValueError, match="may be pages of rows or rows of heads"):
        rope.shift(cache[..., 512:], 9)


def test_hadamard_is_undone(device):
    rope, x = Rope(128, rotary_dim=64), torch.randn(5, 2, 128, device=device)
    keys = rope(x, offset=3, hadamard=True)
    rope.shift(keys, 100, hadamard=True)
    close(keys, hadamard(turned(rope, x, torch.arange(103, 108))).float())


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl"])
def test_axes_move_together_or_each_by_itself(device, model_type):
    rope = Rope.from_config({"model_type": model_type})
    x = torch.randn(2, 4, 1, rope.head_dim, device=device)
    ids, each = torch.randint(0, 99, (2, 3, 2, 4), device=device)
    listed = torch.tensor([5, -2, 0], device=device)[:, None, None]
    for by, added in ((7, 7), (each[0, 0], each[0, 0]), ((5, -2, 0), listed), (each, each)):
        keys = rope(x, positions=ids)
        rope.shift(keys, by)
        close(keys, rope(x, positions=ids + added))


def test_scaling_by_length_needs_the_length(device):
    rope, x = Rope(16, scaling=DYNAMIC), torch.randn(3, 2, 16, device=device)
    keys = rope(x, length=50)
    with pytest.raises(ValueError, match="pass length"):
        rope.shift(keys, 4)
    rope.shift(keys, 4, length=50)
    close(keys, rope(x, offset=4, length=50))


def test_a_norm_after_the_rotation_is_refused_unless_it_commutes():
    hunyuan = Rope.from_config({"model_type": "hunyuan_v1_dense", "head_dim": 16})
    with pytest.raises(ValueError, match="does not commute"):
        hunyuan.shift(torch.randn(3, 2, 16), 4)
    llama4, x = Rope.from_config({"model_type": "llama4_text"}), torch.randn(3, 2, 128)
    keys = llama4(x, norm="per_head")
    llama4.shift(keys, 4)
    close(keys, llama4(x, norm="per_head", offset=4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda caches: {"keys": [*caches, caches[0]]}, r"layers\[0\].keys is written and may"),
        (lambda caches: {"keys": [*caches, caches[0][:2] * 1]}, "slot 3, but the cache has 2 rows"),
        (lambda caches: {"keys": [x.flatten(1) for x in caches]}, "pass head_dim="),
        (lambda caches: {"out": caches[::-1]}, r"layers\[0\].out is written and may"),
        (lambda caches: {"out": [x.half() for x in caches]}, "out is fp16, but must be fp32"),
        (lambda _: {"slots": torch.tensor([1, 1])}, "row 1 of the cache is listed twice"),
        (lambda _: {"out_slots": torch.tensor([1, 1])}, "row 1 of the cache would take two"),
        (lambda _: {"out_slots": torch.tensor([0, 4])}, "out_slots: token 1 of sample 0 has slot"),
        (lambda _: {"by": torch.tensor([1, 2, 3])}, r"by has shape \[3\], but needs \[1, 2\]"),
        (lambda _: {"by": (1, 2)}, "by has 2 axes"),
        (lambda _: {"by": 1.5}, "by must be an int"),
        (lambda _: {"out_scale": 0.5}, "only an e4m3, e5m2 or int8 output takes one"),
        (lambda _: {"norm_after": True}, "norm_after is no option of a shift"),
        (lambda _: {"scale": 2.0}, "the Rope sets scale"),
        (lambda _: {"slot": None}, "did you mean 'slots'"),
    ],
)
def test_what_is_refused_leaves_every_layer_as_it_was(change, message):
    caches = list(torch.randn(8, 4, 2, 16))
    before = [x.clone() for x in caches]
    with pytest.raises((ValueError, TypeError), match=message):
        Rope(16).shift(**{"keys": caches, "by": 2, "slots": torch.tensor([3, 0]), **change(caches)})
    assert all(map(torch.equal, caches, before))


def test_nothing_to_move_is_no_error(device):
    keys = torch.ones(4, 2, 16, device=device)
    none = torch.zeros(0, dtype=torch.int64, device=device)
    Rope(16).shift(keys, none, slots=none, out_slots=none)
    Rope(16).shift(keys[:0], 3)
    assert bool((keys == 1).all())


def test_autograd_notices_a_shift():
    weight, keys = torch.randn(16, requires_grad=True), torch.randn(3, 2, 16)
    product = (weight * keys).sum()
    Rope(16).shift(keys, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with pytest.raises(ValueError, match="no gradient"):
        Rope(16).shift(weight * keys, 1)


def test_a_compiled_function_holds_a_shift(device):
    rope, backend = Rope(16), "inductor" if device == "cuda" else "aot_eager"

    def roll(keys, scales, other, by, slots):
        rope.shift([keys], by, slots=slots, out_slots=slots - 1, dynamic_scale=[scales])
        rope.shift(other[:, 1:], by, out=other[:, :-1])
        return other + 1

    keys = torch.randint(-127, 127, (4, 2, 16), dtype=torch.int8, device=device)
    eager = [keys, torch.rand(4, 2, 1, device=device), torch.randn(1, 4, 2, 16, device=device)]
    compiled, slots = [x.clone() for x in eager], torch.arange(1, 4, device=device)
    function = torch.compile(roll, backend=backend, fullgraph=True)
    for by in (-1, -2):
        assert torch.equal(function(*compiled, by, slots), roll(*eager, by, slots))
    assert all(map(torch.equal, compiled, eager))


@pytest.mark.gpu
def test_a_graph_reads_the_distance_at_each_replay():
    rope, keys = Rope(16).cuda(), torch.randn(6, 2, 16, device="cuda")
    by, graph = torch.tensor(0, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rope.shift(keys[1:], by, out=keys[:-1])
    expected = turned(rope, keys[1:], 8).float()
    by.fill_(8)
    graph.replay()
    close(keys[:-1], expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_shifted_cache_gives_the_logits_of_a_trained_model(device):
    model, tokenizer = load_smollm(device)
    text = "A cache that is shifted must give the same logits as one that was filled in place."
    ids = tokenizer(text, return_tensors="pt").input_ids.to(device)
    positions = torch.arange(ids.shape[1], device=device)[None]

    @torch.no_grad()
    def logits(filled_at, by):
        cache = model(ids[:, :-3], position_ids=positions[:, :-3] + filled_at).past_key_values
        Rope.from_config(model).shift([layer.keys for layer in cache.layers], by, layout="bhsd")
        return model(ids[:, -3:], position_ids=positions[:, -3:] + 5, past_key_values=cache).logits

    expected = logits(5, 0)
    torch.testing.assert_close(logits(105, -100), expected, rtol=0, atol=1e-3)
    assert (logits(105, 0) - expected).abs().max() > 1


def test_a_wan_chunk_moves_in_time(device):
    model = pytest.importorskip("diffusers").WanTransformer3DModel(
        num_attention_heads=2, text_dim=8, ffn_dim=8, num_layers=1
    )
    # Wan's own tables, for 9 frames of 2 x 3 patches.
    cos, sin = (table.to(device) for table in model.rope(torch.empty(1, 16, 9, 4, 6)))
    x = torch.randn(1, 3 * 6, 2, 128, device=device)

    def chunk_at(frame):
        tokens = slice(6 * frame, 6 * frame + 18)
        return rotate_channels(x.double(), cos[:, tokens], sin[:, tokens], True).float()

    rope, keys = Rope.from_config(model), chunk_at(6)
    with pytest.raises(ValueError, match="a distance for each"):
        rope.shift(keys, -4)
    rope.shift(keys, (-4, 0, 0))
    close(keys, chunk_at(2))


@torch.no_grad()
def test_wans_attention_over_a_moved_chunk_is_that_of_one_written_there(device):
    model = pytest.importorskip("diffusers").WanTransformer3DModel(
        num_attention_heads=2, text_dim=8, ffn_dim=8, num_layers=1
    )
    attention, rope = model.blocks[0].attn1.to(device), Rope.from_config(model)
    tables = [table[:, 12:30].to(device) for table in model.rope(torch.empty(1, 16, 9, 4, 6))]
    x = torch.randn(1, 3 * 6, 256, device=device)
    projections = attention.norm_q(attention.to_q(x)), attention.norm_k(attention.to_k(x))
    q, k, v = (each.unflatten(-1, (2, 128)) for each in (*projections, attention.to_v(x)))
    q, k = rope(q, grid=(3, 2, 3), origin=(2, 0, 0)), rope(k, grid=(3, 2, 3), origin=(6, 0, 0))

    def output():
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (q, k, v))
        )
        return attention.to_out[0](mixed.transpose(1, 2).flatten(2))

    expected = attention(x, rotary_emb=tables)
    assert not torch.allclose(output(), expected, atol=1e-2)
    rope.shift(k, (-4, 0, 0))
    torch.testing.assert_close(output(), expected)


@torch.no_grad()
def test_a_cache_that_the_model_stores_in_its_own_order_needs_its_pairing():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    model = transformers.DeepseekV3Model(transformers.DeepseekV3Config(**sizes))
    rope, ids = Rope.from_config(model.config), torch.randint(8, (1, 5))

    def keys_at(start):
        output = model(ids, position_ids=torch.arange(start, start + 5)[None], use_cache=True)
        cache = next(each for each in output.values() if hasattr(each, "layers")).layers[0]
        return next(x for x in (cache.keys, cache.values) if x.shape[-1] in (64, 192))

    keys = keys_at(9)
    with pytest.raises(ValueError, match="pass pairing='interleaved_to_half' for a cache"):
        rope.shift(keys, -7, layout="bhsd")
    rope.shift(keys, -7, layout="bhsd", pairing="interleaved_to_half")
    torch.testing.assert_close(keys, keys_at(2), rtol=1e-4, atol=1e-4)
