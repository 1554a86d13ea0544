"""Starts servers with compiling off: python served.py FOLDER

Each case precompiles a config with the options that the manual gives, and then makes its calls on
the fake GPU. A missing kernel fails the case, and so this program.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch
from command import FAKE_NVRTC, NO_NVRTC, Command
from deployed import pass_for_a_gpu

import rope_jit
from rope_jit import _hooks
from rope_jit.compat import flashinfer, sglang, torchao, vllm

E4M3 = torch.float8_e4m3fn
QWEN = {"model_type": "qwen3", "head_dim": 64}
PARTIAL = {"model_type": "phi", "hidden_size": 256, "num_attention_heads": 2}
LATENT = {"model_type": "deepseek_v3", "kv_lora_rank": 256}
FLUX = {"_class_name": "FluxTransformer2DModel"}
IDS, ONE = torch.arange(3), torch.ones(1)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape).to(dtype)


def qkv(width=64):
    return zeros(3, 4, width), zeros(3, 2, width), zeros(3, 2, width)


def caches(*row, dtype=E4M3):
    return zeros(5, 16, *row, dtype=dtype), zeros(5, 16, *row, dtype=dtype)


def rope_into_a_cache(rope):
    q, k, v = qkv()
    cached = {"out": (q, *caches(2, 64)), "slots": IDS, "to_slots": (False, True, True)}
    for norm in ({}, {"norm_weight": zeros(64)}):
        rope(q, k, v, rotate=(True, True, False), positions=IDS, **cached, **norm)


def rope_with_token_scales(rope):
    scales = [zeros(1, 3, 2, 1, dtype=torch.float32) for _ in "qkv"]
    quantised = {"out_dtype": torch.int8, "dynamic_scale": scales, "norm_weight": zeros(128)}
    rope(*zeros(3, 1, 3, 2, 128), rotate=(True, True, False), grid=(1, 1, 3), **quantised)


def latent_row(rope):
    q, kv, cache = zeros(3, 4, 192), zeros(3, 1, 320), zeros(9, 1, 320)
    options = {"frequencies": rope.frequencies(), "positions": IDS, "interleaved": True}
    cached = {"out": (q, cache), "slots": IDS, "to_slots": (False, True)}
    rope_jit.apply(q, kv, rotary_offset=(128, 256), **options, **cached)


def latent_row_with_scales(rope):
    q, k, latent = zeros(3, 4, 64), zeros(3, 1, 64), zeros(3, 1, 256)
    options = {"frequencies": rope.frequencies(), "positions": IDS, "interleaved": True}
    options |= {"out": (q, zeros(9, 1, 64), zeros(9, 1, 256, dtype=E4M3)), "slots": IDS}
    options |= {"to_slots": (False, True, True), "rotate": (True, True, False)}
    rope_jit.apply(q, k, latent, dynamic_scale=(None, None, torch.ones(9, 1, 2)), **options)


def plain_drop_ins(rope):
    for table in (zeros(8, 64), torch.ones(8, 64)):
        vllm.rotary_embedding(IDS, *qkv()[:2], 64, table, True)
        vllm.fused_qk_norm_rope(zeros(3, 512), 4, 2, 2, 64, 1e-6, *zeros(2, 64), table, True, IDS)
    flashinfer.apply_rope(*qkv()[:2], torch.tensor([0, 3]), torch.tensor([7]))


def vllm_cache(rope):
    for rotary_dim in (64, 0):
        inputs = zeros(3, 512), *zeros(2, 64), zeros(8, 64), IDS, IDS[:2], *caches(2, 64)
        scales = {"kv_cache_dtype": "fp8", "k_scale": ONE, "v_scale": ONE}
        vllm.fused_qknorm_rope_cache(*inputs, 4, 2, 64, rotary_dim, 1e-6, **scales)


def vllm_latent(rope):
    inputs = IDS, zeros(3, 4, 64), zeros(3, 64), zeros(3, 256), zeros(8, 64), False, IDS
    vllm.concat_and_cache_mla_rope_fused(*inputs, caches(320)[0], "fp8", ONE)


def sglang_cache(rope):
    rows = zeros(9, 128), zeros(9, 128)
    sglang.apply_rope_inplace_with_kvcache(*qkv(), *rows, torch.ones(8, 64), IDS, IDS, is_neox=True)


def flashinfer_parts(rope):
    if latent := rope.description.get("latent_dim"):
        return zeros(3, 4, 64), zeros(3, 64), zeros(3, 4, latent), zeros(3, latent)
    q, k, _ = qkv(rope.head_dim)
    width = rope.rotary_dim
    return q[..., :width], k[..., :width], q[..., width:], k[..., width:]


def flashinfer_quantise(rope):
    table = torch.ones(8, rope.rotary_dim)
    flashinfer.rope_quantize_fp8(*flashinfer_parts(rope), table, IDS, not rope.interleaved)


def flashinfer_append(rope):
    v, pages = qkv(rope.head_dim)[2], caches(2, rope.head_dim)
    if latent := rope.description.get("latent_dim"):
        v, pages = None, (caches(latent)[0], caches(64)[0])
    table = torch.ones(8, rope.rotary_dim), IDS
    places = IDS, torch.tensor([0, 3]), IDS * 0, IDS
    flashinfer.rope_quantize_fp8_append_paged_kv_cache(
        *flashinfer_parts(rope), v, *table, pages, *places, not rope.interleaved
    )


def torchao_attention(rope):
    inputs = *zeros(3, 1, 3, 2, rope.head_dim), *torch.ones(2, 3, rope.head_dim)
    torchao.triton_fp8_rope_sdpa_quantize(*inputs, None, rope.interleaved)


def shifts(rope):
    width = rope.description.get("latent_dim", 0) + rope.rotary_dim
    for dtype in (torch.bfloat16, E4M3):
        layers = [zeros(5, 16, 1, width, dtype=dtype) for _ in range(8)]
        rope.shift(layers, -3)
        rope.shift(layers, IDS, slots=IDS, out_slots=IDS + 1)


CASES = [
    (shifts, "--shift --out-dtype bf16,bf16:fp8", [QWEN, LATENT]),
    (rope_into_a_cache, "--slots --out-dtype bf16:fp8", [QWEN]),
    (rope_with_token_scales, "--out-dtype int8 --dynamic-scales 1", [FLUX]),
    (latent_row, "--slots", [LATENT]),
    (latent_row_with_scales, "--slots --out-dtype bf16:bf16:fp8 --dynamic-scales 0:0:2", [LATENT]),
    (plain_drop_ins, "--serving", [QWEN]),
    (vllm_cache, "--slots --many-tensors --out-dtype bf16:bf16:bf16:fp8", [QWEN]),
    (vllm_latent, "--slots --write-back --out-dtype bf16:fp8", [LATENT]),
    (sglang_cache, "--slots --write-back", [QWEN]),
    (flashinfer_quantise, "--out-dtype fp8", [QWEN, PARTIAL, LATENT]),
    (flashinfer_append, "--slots --page-table --out-dtype fp8", [QWEN, PARTIAL, LATENT]),
    (torchao_attention, "--out-dtype fp8 --dynamic-scales 1 --scale-span sequence", [QWEN, FLUX]),
]


def serve(call, options, config, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    line = f"precompile --model . --dtype bf16 --arch 90 --cache-dir built {options}"
    Command(folder, **FAKE_NVRTC)(line)
    os.environ.update(NO_NVRTC, ROPE_JIT_COMPILE="off", ROPE_JIT_CACHE_DIR=str(folder / "built"))
    pass_for_a_gpu()
    call(rope_jit.Rope.from_config(config))
    assert rope_jit.statistics().launches > 0


def main(folder):
    _hooks.exchange_api = lambda: None
    failed = []
    for call, options, configs in CASES:
        for index, config in enumerate(configs):
            # Each gets an engine of its own, with no kernel of another in memory.
            name = f"{call.__name__}-{index}"
            arguments = call, options, config, Path(folder, name)
            child = multiprocessing.get_context("fork").Process(target=serve, args=arguments)
            child.start()
            child.join()
            failed += [name] * bool(child.exitcode)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
