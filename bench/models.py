"""Time parts of real models before and after `rope_jit.patch`, eager and under torch.compile.

    python bench/models.py [--json] [--only wan,flux,llama] [--modes eager,compiled] [--tiny]

Weights are random, in bf16. Times are wall-clock medians, host work included. The two versions take
turns, so that drifting clocks meet both alike. Wan and Flux need diffusers, Llama transformers.
"""

import argparse
import copy
import json
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

import rope_jit

ROUNDS = 9
WARM_UP = 3
MODES = ("eager", "compiled")
# In bf16 the two versions round differently. This catches a broken run; the tests check exactness.
LARGEST_DIFFERENCE = 0.05


@dataclass
class Workload:
    title: str
    module: torch.nn.Module
    # Called once for each version of the module, since a decode step changes its cache.
    make_arguments: Callable[[], dict]
    calls_per_round: int


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def wan(options: Namespace) -> Workload:
    from diffusers.models.transformers import transformer_wan

    heads, hidden, frames, height, width = (
        (2, 64, 2, 4, 6) if options.tiny else (12, 8960, 21, 60, 104)
    )
    dim = heads * 128
    block = transformer_wan.WanTransformerBlock(dim, hidden, heads, cross_attn_norm=True)
    rope = transformer_wan.WanRotaryPosEmbed(128, (1, 2, 2), 1024)
    tables = rope(torch.empty(1, 1, frames, height, width))
    tokens = tables[0].shape[1]
    arguments = {
        "hidden_states": noise(1, tokens, dim),
        "encoder_hidden_states": noise(1, 512, dim),
        "temb": noise(1, 6, dim) / 4,
        "rotary_emb": tables,
    }
    return Workload(f"Wan block, {heads} heads, {tokens} tokens", block, lambda: arguments, 3)


def flux(options: Namespace) -> Workload:
    from diffusers.models.transformers import transformer_flux

    heads, text, side = (2, 4, 4) if options.tiny else (24, 512, 64)
    dim = heads * 128
    block = transformer_flux.FluxTransformerBlock(dim, heads, 128)
    image_ids = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side))
    ids = torch.cat([image_ids.new_zeros(text, 3), image_ids])
    arguments = {
        "hidden_states": noise(1, side * side, dim),
        "encoder_hidden_states": noise(1, text, dim),
        "temb": noise(1, dim),
        "image_rotary_emb": transformer_flux.FluxPosEmbed(10000, [16, 56, 56])(ids),
    }
    title = f"Flux block, {heads} heads, {text} + {side * side} tokens"
    return Workload(title, block, lambda: arguments, 10)


def llama(options: Namespace) -> Workload:
    from transformers import LlamaConfig, LlamaModel, StaticCache

    heads, hidden, context = (4, 64, 256) if options.tiny else (32, 14336, 2048)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=heads * 128,
        intermediate_size=hidden,
        num_hidden_layers=options.llama_layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        attn_implementation="sdpa",
    )

    model = LlamaModel(config)

    def make_arguments() -> dict:
        # A static cache makes every step cost the same, and holds all the steps that are timed.
        cache = StaticCache(config, max_cache_len=context)
        cache.early_initialization(1, heads // 4, 128, torch.bfloat16, torch.device(options.device))
        prompt, token = torch.arange(65, device=options.device)[None].split(64, dim=1)
        model(input_ids=prompt, past_key_values=cache)
        return {"input_ids": token.clone(), "position_ids": token.clone(), "past_key_values": cache}

    title = f"Llama decode step, {heads} heads, {options.llama_layers} layers"
    return Workload(title, model, make_arguments, 20)


WORKLOADS = {"wan": wan, "flux": flux, "llama": llama}


def launches() -> int:
    counts = rope_jit.statistics()
    return counts.launches + counts.host_calls


def seconds_per_call(step: Callable[[], Tensor], calls: int, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def warmed(
    module: torch.nn.Module, arguments: dict, mode: str
) -> tuple[Callable[[], Tensor], Tensor, int]:
    """Return a function that runs one step, its output after the warm-up, and its launches."""
    run = torch.compile(module, fullgraph=True, dynamic=False) if mode == "compiled" else module

    def step() -> Tensor:
        return run(**arguments)[0]

    for _ in range(WARM_UP):
        step()
    before = launches()
    return step, step().float(), launches() - before


def measure(workload: Workload, mode: str, options: Namespace) -> dict:
    stock = workload.module.to(torch.bfloat16).eval()
    patched = copy.deepcopy(stock)
    report = rope_jit.patch(patched)
    stock_step, expected, _ = warmed(stock, workload.make_arguments(), mode)
    patched_step, actual, count = warmed(patched, workload.make_arguments(), mode)
    difference = ((actual - expected).norm() / expected.norm()).item()
    if count == 0 or not difference < LARGEST_DIFFERENCE:
        sys.exit(f"{workload.title}: {count} launches, outputs differ by {difference}\n{report}")

    calls = 1 if options.tiny else workload.calls_per_round
    rounds = [
        [seconds_per_call(step, calls, options.device) for step in (stock_step, patched_step)]
        for _ in range(ROUNDS)
    ]
    before, after = (statistics.median(times) for times in zip(*rounds, strict=True))
    quartiles = statistics.quantiles(first / second for first, second in rounds)
    return {
        "workload": workload.title,
        "mode": mode,
        "before_ms": before * 1e3,
        "after_ms": after * 1e3,
        "speedup": before / after,
        "speedup_quartiles": [quartiles[0], quartiles[2]],
        "launches": count,
        "relative_difference": difference,
    }


def print_table(device: str, rows: list[dict]) -> None:
    print(f"{device}, torch {torch.__version__}")
    print(f"{'':44} {'mode':9} {'before ms':>10} {'after ms':>10} {'speedup':>8}  quartiles")
    for row in rows:
        low, high = row["speedup_quartiles"]
        print(
            f"{row['workload']:44} {row['mode']:9} {row['before_ms']:10.3f} "
            f"{row['after_ms']:10.3f} {row['speedup']:8.3f}  {low:.3f} to {high:.3f}"
        )


def parse_options() -> Namespace:
    def some_of(choices: Collection[str]) -> dict:
        def parse(text: str) -> list[str]:
            if not set(text.split(",")) <= set(choices):
                raise argparse.ArgumentTypeError(f"'{text}' is not among {', '.join(choices)}")
            return text.split(",")

        return {"type": parse, "default": list(choices), "help": ",".join(choices)}

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", **some_of(WORKLOADS))
    parser.add_argument("--modes", **some_of(MODES))
    parser.add_argument("--llama-layers", type=int, default=4, help="of Llama 3 8B's 32")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which also run on a CPU")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.device == "cpu" and not options.tiny:
        parser.error("found no GPU; --tiny checks the benchmark on the CPU")
    return options


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    rows = []
    for name in options.only:
        with torch.device(options.device):
            workload = WORKLOADS[name](options)
        for mode in options.modes:
            print(f"{workload.title}, {mode}", file=sys.stderr)
            with torch.no_grad():
                rows.append(measure(workload, mode, options))
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    if options.json:
        print(json.dumps({"device": device, "torch": torch.__version__, "rows": rows}, indent=2))
    else:
        print_table(device, rows)


if __name__ == "__main__":
    main()
