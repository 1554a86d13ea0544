"""How each peer runs a workload.

A function takes a workload and returns a call from its tensors to its results, or None where the
peer has no kernel for it. A peer works in place or not as it can, which moves the same bytes. On a
grid and for packed sequences, peers are handed tables gathered per token; gathering by ids is part
of their time. For a backward they get the negated sines.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

import timing
from workloads import EPSILON, THETA, Workload, as_list, matrices


def token_tables(work: Workload, convert: Callable = lambda *tables: tables) -> Callable:
    """Return a function that gives `convert(cos, sin)` of tables [tokens, pairs]."""
    tables = [t if t.dtype == torch.bfloat16 else t.float() for t in work.cos_sin]
    # Made now, since torch.compile cannot trace a cached property's first use.
    _ = work.coordinates, work.weights
    if work.ids:
        return lambda: convert(*[work.gather(table) for table in tables])
    gathered = convert(*map(work.gather, tables))
    return lambda: gathered


def copy_of_v(work: Workload, v: Tensor) -> Tensor:
    return v if work.inplace else v.contiguous()


def after_norm(work: Workload, rotate: Callable) -> Callable | None:
    """Complete a rotation of q and k with PyTorch's norm before it, and its copy of v."""

    def call(*tensors: Tensor) -> list[Tensor]:
        rotated = tensors[:2]
        if work.norm:
            rotated = [work.normalise(x, w) for x, w in zip(rotated, work.weights, strict=True)]
        return [*as_list(rotate(*rotated)), *(copy_of_v(work, v) for v in tensors[2:])]

    # No peer repeats heads, converts, or starts its window past the first channel.
    beyond = work.memory == "grouped" or work.out_dtype != work.dtype or work.rotary_offset
    return None if beyond else call


def in_pytorch(work: Workload) -> Callable:
    """Return the workload as a function of tensors and weights that overwrites nothing."""
    tables = token_tables(work)
    return lambda tensors, weights: [
        y.to(work.out_dtype) if index < 2 else copy_of_v(work, y)
        for index, y in enumerate(work.formula(tensors, weights, *tables(), torch.float32))
    ]


def rope_jit(work: Workload) -> Callable:
    return lambda *tensors: work.ours(tensors, work.weights)


def eager(work: Workload) -> Callable:
    formula = in_pytorch(work)
    return lambda *tensors: formula(tensors, work.weights)


def compiled(work: Workload) -> Callable:
    torch.compiler.reset()
    return torch.compile(eager(work), fullgraph=True, dynamic=False)


@functools.cache
def _flash_attn_rotary() -> ModuleType:
    """Load the one Triton file: the package's __init__ needs its compiled attention kernels."""
    package = importlib.util.find_spec("flash_attn")
    if package is None:
        raise ModuleNotFoundError("No module named 'flash_attn'")
    path = Path(package.origin).parent / "ops/triton/rotary.py"
    spec = importlib.util.spec_from_file_location("flash_attn_triton_rotary", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def flash_attn(work: Workload) -> Callable | None:
    if work.head_dim > 256:
        return None
    apply_rotary, tables = _flash_attn_rotary().apply_rotary, token_tables(work)

    def rotate(*tensors: Tensor) -> Sequence[Tensor]:
        cos, sin = tables()
        return [
            apply_rotary(x, cos, sin, interleaved=work.interleaved, inplace=work.inplace)
            for x in tensors
        ]

    return after_norm(work, rotate)


def liger(work: Workload) -> Callable | None:
    from liger_kernel.ops.rope import rope_forward

    if work.interleaved or len(work.heads) == 1 or work.rotary_dim != work.head_dim:
        return None
    tables = token_tables(work, lambda *tables: [work.by_channel(table)[None] for table in tables])

    def rotate(q: Tensor, k: Tensor) -> list[Tensor]:
        results = rope_forward(q.transpose(1, 2), k.transpose(1, 2), *tables())
        return [y.transpose(1, 2) for y in results[:2]]

    return after_norm(work, rotate)


def flashinfer(work: Workload) -> Callable | None:
    from flashinfer.rope import apply_rope_with_cos_sin_cache_inplace

    if work.memory == "fused" and work.norm == "across_heads" and work.start_frame == 0:
        return _flashinfer_wan(work)
    # Its vectors must divide half a head; at head_dim 72 it faults and takes the process with it.
    if work.head_dim % 16 or work.rotary_dim % 16 or work.shift or work.dtype == torch.float32:
        return None
    if (work.ids and work.split) or work.layout == "bhsd" or sum(work.heads) == 1:
        return None
    if work.ids:
        cache, ids = torch.cat(work.cos_sin, 1).float(), work.coordinates[0]
    else:
        cache = torch.cat(token_tables(work)(), 1).float()
        ids = torch.arange(work.tokens, device=timing.DEVICE)
        ids = ids.repeat_interleave(work.batch) if work.layout == "sbhd" else ids.repeat(work.batch)

    def rotate(*tensors: Tensor) -> Sequence[Tensor]:
        ordered = [x.transpose(0, 1) if work.layout == "sbhd" else x for x in tensors]
        flat = [x.view(len(ids), -1) for x in ordered]
        border = work.heads[0] // 2 * work.head_dim
        q, k = flat if len(flat) == 2 else flat[0].tensor_split([border], 1)
        apply_rope_with_cos_sin_cache_inplace(ids, q, k, work.head_dim, cache, not work.interleaved)
        return tensors

    return after_norm(work, rotate)


def _flashinfer_wan(work: Workload) -> Callable:
    from flashinfer.norm import fused_qk_rmsnorm_rope

    channels = ("num_frame_channels", "num_height_channels", "num_width_channels")
    sizes = {
        **dict(zip(("ppf", "pph", "ppw"), work.grid, strict=True)),
        **{name: 2 * pairs for name, pairs in zip(channels, work.split, strict=True)},
        **dict(zip(("num_heads_q", "num_heads_k", "num_heads_v"), work.heads, strict=True)),
        "head_dim": work.head_dim,
    }

    def call(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        qkv = q.as_strided((*q.shape[:2], q.stride(1)), (*q.stride()[:2], 1))
        return fused_qk_rmsnorm_rope(qkv, *work.weights, **sizes, eps=EPSILON, base=THETA)

    return call


def comfy_kitchen(work: Workload) -> Callable | None:
    import comfy_kitchen

    if 2 * work.pairs != work.head_dim:
        return None
    table = token_tables(work, lambda cos, sin: matrices(cos, sin).float()[None, :, None])
    suffix = ("" if work.interleaved else "_split_half") + ("1" if len(work.heads) == 1 else "")
    if work.norm == "per_head":
        fused = getattr(comfy_kitchen, "rms_rope" + suffix)
        return lambda *tensors: as_list(fused(*tensors, table(), *work.weights, EPSILON))
    rotate = getattr(comfy_kitchen, "apply_rope" + suffix)
    return after_norm(work, lambda *tensors: rotate(*tensors, table()))


# With the distribution whose version is reported.
PEERS = {
    "rope-jit": (rope_jit, None),
    "eager": (eager, "torch"),
    "torch.compile": (compiled, "torch"),
    "flash-attn": (flash_attn, "flash-attn"),
    "liger": (liger, "liger-kernel"),
    "flashinfer": (flashinfer, "flashinfer-python"),
    "comfy-kitchen": (comfy_kitchen, "comfy-kitchen"),
}
