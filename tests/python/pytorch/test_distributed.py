"""DTensors and sharded models, in real processes."""

import pytest


def test_four_ranks_agree_with_the_whole_call(run_python):
    pytest.importorskip("transformers")
    run_python(
        """
        from pathlib import Path

        import torch
        import transformers.models.llama.modeling_llama  # Once, and not in each process.
        from support import ranks

        store = Path("store").resolve()
        torch.multiprocessing.start_processes(ranks.main, (store,), 4, start_method="fork")
        """,
        CUDA_VISIBLE_DEVICES="",
    )
