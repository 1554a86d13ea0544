"""SmolLM2 with its real weights, for tests that are skipped where it cannot be had."""

import pytest
import torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_smollm(device):
    """Returns the model in fp32, and its tokenizer."""
    hub, transformers = pytest.importorskip("huggingface_hub"), pytest.importorskip("transformers")
    cached = hub.try_to_load_from_cache(NAME, "model.safetensors") is not None
    if not cached:
        try:  # One quick question first: loading would retry for minutes without a network.
            hub.get_hf_file_metadata(hub.hf_hub_url(NAME, "model.safetensors"), timeout=5)
        except Exception as error:
            pytest.skip(f"{NAME} is neither cached nor reachable: {error!r}")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, local_files_only=cached
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, local_files_only=cached)
    return model.to(device), tokenizer
