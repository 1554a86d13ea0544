"""Measures what a patched Qwen3-0.6B loses at its first request, and at 20 more of other shapes.

    ROPE_JIT_CACHE_DIR=$(mktemp -d) python bench/stalls.py [--json FILE]

A request's loss is its first time less the median of three repeats. The stock model serves each
request first, so that PyTorch's own first use of a shape is not counted. Times are in milliseconds.
"""

import argparse
import copy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rope_jit
import timing
from language_models import SHAPES, decoder, without_cudnn

MOST_LOST = 20.0
MOST_APART = 0.1  # Of the logits, as a share of their norm: 28 layers round differently in bf16.
FIRST = (1, 64)
LATER = [(1, tokens) for tokens in (1, 7, 33, 200, 500, 1000, 2500, 4096, 8000)]
LATER += [(2, 17), (2, 3000), (3, 100), (4, 512), (7, 9), (8, 2048), (16, 64), (32, 300)]
LATER += [(64, 5), (128, 40), (256, 16)]


@without_cudnn()
def serve(model: Any, ids: Tensor) -> tuple[float, Tensor]:
    """Generate two tokens. Return the time, and the logits of the first."""
    settings = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    torch.cuda.synchronize()
    start = time.perf_counter()
    logits = model.generate(ids, attention_mask=torch.ones_like(ids), **settings).logits[0]
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3, logits


def measure(stock: Any, patched: Any, batch: int, tokens: int) -> dict[str, Any]:
    ids = torch.randint(256, (batch, tokens), device=timing.DEVICE)
    _, expected = serve(stock, ids)
    before = rope_jit.statistics()
    first, logits = serve(patched, ids)
    after = rope_jit.statistics()
    usual = statistics.median(serve(patched, ids)[0] for _ in range(3))
    apart = ((logits - expected).norm() / expected.norm()).item()
    return {
        "request": f"{batch} x {tokens}",
        "usual": usual,
        "lost": first - usual,
        "compiles": after.compiles - before.compiles,
        "tunings": after.tunings - before.tunings,
        "apart": apart,
        "right": apart <= MOST_APART and after.launches > before.launches,
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    arguments = parser.parse_args()
    with timing.on_gpu():
        report = timing.Report(arguments.json)
        with torch.device(timing.DEVICE):
            stock = decoder(SHAPES["qwen3"], argparse.Namespace(tiny=False), whole=True)
        rope_jit.patch(patched := copy.deepcopy(stock))
        for shape in [FIRST, *LATER]:
            row = measure(stock, patched, *shape)
            report.add(**row, met=row["right"] and (shape == FIRST or row["lost"] <= MOST_LOST))
    return int(not all(row["met"] for row in report.rows))


if __name__ == "__main__":
    sys.exit(main())
