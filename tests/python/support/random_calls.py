"""Seeded valid calls of `apply`, and for each option a value that differs from the call's."""

import random
from dataclasses import dataclass, replace

import torch

B, S, H, D, ROWS = 2, 6, 4, 24, 40
FP8 = torch.float8_e4m3fn
ORDERS = {"bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)}


@dataclass
class Call:
    tensors: list
    options: dict

    def with_option(self, name, value):
        return replace(self, options={**self.options, name: value})


def draw_coefficients(draw, pairs):
    angles = torch.randn(ROWS, pairs)
    kinds = [
        {"cos": angles.cos(), "sin": angles.sin()},
        {"table": torch.polar(torch.ones_like(angles), angles)},
        {"table": torch.randn(ROWS, 2 * pairs)},
        {"angles": angles},
        {"angles": torch.randn(ROWS, 2 * pairs), "rotary_dim": 2 * pairs},
        {"matrices": torch.randn(ROWS, pairs, 2, 2)},
        {"frequencies": angles[0], "scale": draw.choice([None, 1.5])},
    ]
    return draw.choice(kinds)


def draw_positions(draw, pairs, batch):
    axes = {"split": (pairs // 2, pairs // 2), "round_robin": draw.random() < 0.5}
    kinds = [
        {},
        {"offset": 3},
        {"offset": torch.randint(1, 9, (batch,))},
        {"token_offset": 2},
        {"context_parallel": (2, 1)},
        {"token_range": (1, 5), "offset": 2},
        {"positions": torch.randint(1, ROWS, (batch, S))},
        {"positions": torch.randint(1, ROWS, (2, batch, S)), **axes},
        {"grid": (2, 3), "origin": (4, 1), **axes},
        {"grid": torch.tensor([[4, 3]]), "token_offset": 6, **axes},
    ]
    if batch == 1:
        kinds += [{"cu_seqlens": torch.tensor([0, 2, S]), "offset": 1}] * 3
    return draw.choice(kinds)


def draw_outputs(draw, tensors, options):
    kinds = [
        {},
        {"inplace": True},
        {"out": [torch.zeros_like(x) for x in tensors]},
        {"out": [*(None for _ in tensors[1:]), torch.zeros_like(tensors[0]).half()]},
        {"out_dtype": torch.bfloat16},
        {"out_dtype": FP8, "out_scale": 0.25},
    ]
    if options["layout"] != "thd":
        kinds.append({"out_layout": "sbhd" if options["layout"] == "bshd" else "bshd"})
    if "fused" not in options and "norm" not in options:
        kinds.append({"out_heads": draw.choice([2, 8])})
    if "fused" not in options and options["layout"] in ("bshd", "thd"):
        tokens = tensors[0].numel() // (H * D)
        heads = (H * D,) if "head_dim" in options else (H, D)
        caches = [torch.zeros(3, 5, *heads) for _ in tensors]
        kinds.append({"out": caches, "slots": torch.randperm(15)[:tokens]})
    return draw.choice(kinds)


def random_call(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    layout, count = draw.choice([*ORDERS, "thd"]), draw.randint(1, 3)
    options = {"layout": layout, "interleaved": draw.random() < 0.5}
    options["conjugate"] = draw.random() < 0.3
    tensors = [torch.randn(B, S, H, D) for _ in range(count)]
    tensors = [x[0] if layout == "thd" else x.permute(ORDERS[layout]).contiguous() for x in tensors]
    if layout != "bhsd" and draw.random() < 0.2:
        tensors, options["head_dim"] = [x.flatten(-2) for x in tensors], D
    if count == 1 and draw.random() < 0.4:
        options |= {"fused": (3, 1), "rotate": (True, False)}
    elif count == 3:
        options["rotate"] = (True, True, False)
    pairs = draw.choice([4, 8, 12])
    options |= draw_coefficients(draw, pairs)
    if pairs < D // 2:
        options["rotary_offset"] = draw.choice([None, 2])
    options |= draw_positions(draw, pairs, 1 if layout == "thd" else B)
    if draw.random() < 0.3:
        options |= {"norm": "per_head", "norm_eps": 0.5}
        options |= draw.choice([{}, {"norm_weight": torch.rand(D), "norm_offset": 1.0}])
    return Call(tensors, options | draw_outputs(draw, tensors, options))


def changes(call):
    """Returns for each option a value that is neither the call's nor the default."""
    given, first = call.options, call.tensors[0]
    batch = 1 if given["layout"] == "thd" else B
    split = given.get("split", (5, 7))

    def other(name, shape=(ROWS, 4)):
        return torch.randn_like(given[name]) if name in given else torch.randn(shape)

    def other_ids(name, shape, bound):
        return (given[name] + 1) % bound if name in given else torch.randint(1, bound, shape)

    return {
        **{name: other(name) for name in ("cos", "sin", "table", "angles", "frequencies")},
        "matrices": other("matrices", (ROWS, 4, 2, 2)),
        "scale": 0.5,
        "check_columns": False,
        "dependent_launch": False,
        "conjugate": not given["conjugate"],
        "rounding": "stepwise",
        "interleaved": not given["interleaved"],
        "pairing": "interleaved_to_half",
        "streams": 2,
        "step": (0.5, 2.0),
        "norm_kind": "layer",
        "norm_after": True,
        "norm_bias": torch.rand(D),
        "rotary_dim": 12,
        "rotary_offset": 4,
        "split": (split[0] + 1, split[1] - 1),
        "round_robin": not given.get("round_robin"),
        "layout": "sbhd" if given["layout"] == "bhsd" else "bhsd",
        "head_dim": 2 * D,
        "fused": (1, 3),
        "rotate": False,
        "positions": other_ids("positions", (batch, S), ROWS),
        "offset": 11,
        "cu_seqlens": torch.tensor([0, 3, S]),
        "grid": (6, 1) if "split" in given else (3,),
        "origin": (7, 2),
        "token_offset": 1,
        "context_parallel": (3, 1),
        "token_range": (2, 4),
        "norm": "across_heads",
        "norm_weight": torch.rand(D),
        "norm_eps": 2.0,
        "norm_offset": 3.0,
        "inplace": not given.get("inplace"),
        "out": None if "out" in given else [torch.zeros_like(first) for _ in call.tensors],
        "out_dtype": torch.float16,
        "out_heads": 1,
        "out_layout": "sbhd" if given["layout"] == "bhsd" else "bhsd",
        "out_scale": 4.0,
        "slots": other_ids("slots", (batch * S,), 15),
        "to_slots": False,
        "cache_layout": "sbhd",
        "page_table": torch.tensor([[2, 0, 1]] * batch),
        "page_bounds": torch.tensor([0, 3]),
        "sequence_ids": torch.zeros(batch * S, dtype=torch.int32),
        "dynamic_scale": [torch.zeros(*x.shape[:-1], 1) for x in call.tensors],
        "scale_span": "sequence",
        "scale_floor": 0.5,
        "scale_pow2": True,
        "write_back": True,
        "hadamard": True,
    }
