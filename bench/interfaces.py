"""Times each feature through `apply`, `Rope`, a drop-in and torch.compile, small and large.

    python bench/interfaces.py [FEATURE ...] [--json FILE]

The host bounds a small call, so its figure is wall time. A large call's is GPU time. Both are in
microseconds. Each result is compared with that of `apply`. c_call.cpp times C and C++.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rope_jit
import timing
from rope_jit.compat import flashinfer, sglang, transformers, vllm, wan
from workloads import EPSILON, ROUNDED_OFTEN, THETA, as_list, error

SMALL, LARGE = 8, 8192
HEADS, HEAD_DIM, PAGE = (32, 8, 8), 128, 16
FP8 = torch.float8_e4m3fn
ONE_FP8_STEP = 2.0**-3


class Buffers:
    """What a call of any feature may take."""

    def __init__(self, tokens: int, table: Tensor) -> None:
        generator = torch.Generator(timing.DEVICE).manual_seed(0)
        self.qkv = torch.randn(
            tokens, sum(HEADS) * HEAD_DIM, generator=generator, device=timing.DEVICE
        ).bfloat16()
        self.q, self.k, self.v = self.qkv.unflatten(1, (-1, HEAD_DIM)).split(HEADS, 1)
        self.batched = [x[None] for x in (self.q, self.k)]
        self.caches = [self.k.new_zeros(-(-tokens // PAGE), PAGE, *self.k.shape[1:]) for _ in "kv"]
        self.fp8_caches = [cache.to(FP8) for cache in self.caches]
        self.rows = [cache.flatten(0, 1).flatten(1) for cache in self.caches]
        self.ids = torch.arange(tokens, device=timing.DEVICE)
        self.slots = self.ids.flip(0)
        self.bounds = torch.tensor([0, tokens // 2, tokens], device=timing.DEVICE).int()
        self.offsets = torch.zeros_like(self.bounds[1:])
        self.grid = (tokens // 8, 2, 4)
        self.grid_tensor = torch.tensor([self.grid])
        self.cos, self.sin = (t.repeat(1, 2)[None].bfloat16() for t in table[:tokens].chunk(2, 1))


class Feature(NamedTuple):
    call: Callable[[Callable, Buffers], Any]  # Its first argument is `apply` or a `Rope`.
    coefficients: dict[str, Any]  # What `apply` takes in the place of the `Rope`.
    rope: rope_jit.Rope
    drop_in: Callable[[Buffers], Any]
    # Those of the buffers that all interfaces write; None for the call's results.
    written: Callable[[Buffers], Sequence[Tensor]] | None = None


def make_features(table: Tensor) -> dict[str, Feature]:
    rope = rope_jit.Rope(HEAD_DIM, theta=THETA).to(timing.DEVICE)
    video = rope_jit.Rope(HEAD_DIM, interleaved=True, split=(22, 21, 21)).to(timing.DEVICE)
    angles = torch.arange(LARGE // 8)[:, None] * video.frequencies().cpu()
    turns = torch.polar(torch.ones_like(angles), angles).to(timing.DEVICE)
    weights = [(torch.rand(HEAD_DIM, device=timing.DEVICE) + 0.5).bfloat16() for _ in "qk"]
    scale, by_table = torch.tensor([0.5], device=timing.DEVICE), {"table": table}
    norm = {"norm": "per_head", "norm_eps": EPSILON}

    def to_caches(rotate: Callable, b: Buffers, caches: Sequence[Tensor], **more: Any) -> Any:
        options = {"rotate": (True, True, False), "to_slots": (False, True, True), **more}
        return rotate(b.q, b.k, b.v, positions=b.ids, slots=b.slots, out=(b.q, *caches), **options)

    def step(b: Buffers, caches: Sequence[Tensor], **more: Any) -> Any:
        sizes = *HEADS[:2], HEAD_DIM, HEAD_DIM, EPSILON
        return vllm.fused_qknorm_rope_cache(
            b.qkv, *weights, table, b.ids, b.slots, *caches, *sizes, **more
        )

    normed = {**norm, "norm_weight": (*weights, None)}
    return {
        "plain": Feature(
            lambda rotate, b: rotate(*b.batched),
            by_table,
            rope,
            lambda b: transformers.apply_rotary_pos_emb(*b.batched, b.cos, b.sin, unsqueeze_dim=2),
        ),
        "ids": Feature(
            lambda rotate, b: rotate(b.q, b.k, positions=b.ids, inplace=True),
            by_table,
            rope,
            lambda b: vllm.rotary_embedding(b.ids, b.q, b.k, HEAD_DIM, table, True),
            lambda b: [b.q, b.k],
        ),
        "packed": Feature(
            lambda rotate, b: rotate(b.q, b.k, cu_seqlens=b.bounds, offset=b.offsets),
            by_table,
            rope,
            lambda b: flashinfer.apply_rope(b.q, b.k, b.bounds, b.offsets),
        ),
        "grid": Feature(
            lambda rotate, b: rotate(b.batched[0], grid=b.grid),
            {"table": turns, "interleaved": True},
            video,
            lambda b: wan.causal_rope_apply(b.batched[0], b.grid_tensor, turns),
        ),
        "norm": Feature(
            lambda rotate, b: rotate(
                b.q, b.k, positions=b.ids, inplace=True, norm_weight=weights, **norm
            ),
            by_table,
            rope,
            lambda b: vllm.fused_qk_norm_rope(
                b.qkv, *HEADS, HEAD_DIM, EPSILON, *weights, table, True, b.ids
            ),
            lambda b: [b.q, b.k],
        ),
        "cache": Feature(
            lambda rotate, b: to_caches(rotate, b, b.caches),
            by_table,
            rope,
            lambda b: sglang.apply_rope_inplace_with_kvcache(
                b.q, b.k, b.v, *b.rows, table, b.ids, b.slots, is_neox=True
            ),
            lambda b: [b.q, *b.caches],
        ),
        "step": Feature(
            lambda rotate, b: to_caches(rotate, b, b.caches, **normed),
            by_table,
            rope,
            lambda b: step(b, b.caches),
            lambda b: b.caches,
        ),
        "step-fp8": Feature(
            lambda rotate, b: to_caches(
                rotate, b, b.fp8_caches, out_scale=(None, scale, scale), **normed
            ),
            by_table,
            rope,
            lambda b: step(b, b.fp8_caches, kv_cache_dtype="fp8", k_scale=scale, v_scale=scale),
            lambda b: b.fp8_caches,
        ),
    }


def measure(name: str, feature: Feature, table: Tensor) -> dict[str, Any]:
    def by_apply(*tensors: Tensor, **options: Any) -> Any:
        return rope_jit.apply(*tensors, **options, **feature.coefficients)

    def results(call: Callable[[Buffers], Any], tokens: int) -> list[Tensor]:
        returned = call(buffers := Buffers(tokens, table))
        found = feature.written(buffers) if feature.written else as_list(returned)
        # The rows of a page that no token takes would have no largest value to compare with.
        return [x.float().flatten(0, 1)[:tokens] if x.shape[1] == PAGE else x for x in found]

    torch.compiler.reset()
    calls = {
        "apply": partial(feature.call, partial(rope_jit.apply, **feature.coefficients)),
        "Rope": partial(feature.call, feature.rope),
        "drop-in": feature.drop_in,
        "compiled": torch.compile(lambda b: feature.call(by_apply, b), dynamic=False),
    }
    bound = ONE_FP8_STEP if name.endswith("fp8") else ROUNDED_OFTEN
    wrong = [
        f"{interface} at {tokens}"
        for tokens in (SMALL, LARGE)
        for interface, call in calls.items()
        if error(results(call, tokens), results(calls["apply"], tokens)) > bound
    ]
    small = Buffers(SMALL, table)
    host = timing.host_times(*(partial(call, small) for call in calls.values()))
    sets = [[Buffers(LARGE, table)] for _ in range(4)]
    return {
        **{f"small {interface}": time for interface, time in zip(calls, host, strict=True)},
        **{f"large {interface}": timing.gpu_time(call, sets) for interface, call in calls.items()},
        "wrong": wrong,
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("features", nargs="*", metavar="FEATURE")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    arguments = parser.parse_args()
    with timing.on_gpu(), torch.no_grad():
        angles = torch.arange(LARGE)[:, None] * rope_jit.Rope(HEAD_DIM, theta=THETA).frequencies()
        table = torch.cat([angles.cos(), angles.sin()], 1).to(timing.DEVICE, torch.float32)
        features = make_features(table)
        if unknown := [name for name in arguments.features if name not in features]:
            parser.error(f"{unknown[0]} is not one of {', '.join(features)}")
        report = timing.Report(arguments.json)
        for name in arguments.features or features:
            report.add(feature=name, **measure(name, features[name], table))
    return int(any(row["wrong"] for row in report.rows))


if __name__ == "__main__":
    sys.exit(main())
