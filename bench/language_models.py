"""Language models at their real widths, with random weights."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import rope_jit
from model_workloads import MODES, Step, Workload, inference


class Shape(NamedTuple):
    title: str
    model_type: str
    hidden: int
    inner: int
    heads: tuple[int, int]
    layers: int  # Those that are timed.
    fields: dict[str, Any]


SHAPES = {
    "qwen3": Shape("Qwen3-0.6B", "qwen3", 1024, 3072, (16, 8), 8, {"head_dim": 128}),
    "qwen3-8b": Shape("Qwen3 8B", "qwen3", 4096, 12288, (32, 8), 4, {"head_dim": 128}),
    "llama": Shape("Llama 3 8B", "llama", 4096, 14336, (32, 8), 4, {"head_dim": 128}),
    "gemma3": Shape("Gemma 3 12B", "gemma3_text", 3840, 15360, (16, 8), 6, {"head_dim": 256}),
    "deepseek": Shape("DeepSeek-V3, dense", "deepseek_v3", 7168, 18432, (128, 128), 2, {}),
}


def decoder(shape: Shape, options: Namespace, whole: bool = False) -> Any:
    """The layers alone, with a tiny vocabulary and no head; or the `whole` of Qwen3-0.6B."""
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    shape = shape._replace(layers=28) if whole else shape
    shape = shape._replace(hidden=64, inner=64, heads=(2, 2), layers=1) if options.tiny else shape
    config = AutoConfig.for_model(
        shape.model_type,
        vocab_size=151936 if whole and not options.tiny else 256,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads[0],
        num_key_value_heads=shape.heads[1],
        tie_word_embeddings=True,
        **shape.fields,
    )
    cls = AutoModelForCausalLM if whole else AutoModel
    return cls.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16).eval()


def token_ids(batch: int, tokens: int, options: Namespace) -> Tensor:
    return torch.randint(256, (batch, min(tokens, 8) if options.tiny else tokens))


def decode_step(model: Any, batch: int, before: int, context: int) -> Step:
    """One token after some. In a static cache each step costs the same, and all of them fit."""
    from transformers import StaticCache

    cache = StaticCache(model.config, max_cache_len=context)
    ids = torch.arange(before + 1, device=model.device).expand(batch, -1)
    prompt, token = ids.split(before, dim=1)
    inference(input_ids=prompt % 256, past_key_values=cache)(model)
    return inference(input_ids=token % 256, position_ids=token.clone(), past_key_values=cache)


def use_liger(model: nn.Module) -> nn.Module:
    """Give a Qwen3 Liger's RoPE, and its RMSNorm on q and k: the work that `patch` takes."""
    from liger_kernel.transformers import LigerRMSNorm, liger_rotary_pos_emb
    from transformers.models.qwen3 import modeling_qwen3

    for layer in model.layers:
        for name in ("q_norm", "k_norm"):
            own = getattr(layer.self_attn, name)
            norm = LigerRMSNorm(own.weight.numel(), own.variance_epsilon)
            norm.weight = own.weight
            setattr(layer.self_attn, name, norm)

    # The function is a global, which the other versions of the model read too.
    scope, stock = vars(modeling_qwen3), modeling_qwen3.apply_rotary_pos_emb
    model.register_forward_pre_hook(
        lambda *_: scope.update(apply_rotary_pos_emb=liger_rotary_pos_emb)
    )
    model.register_forward_hook(lambda *_: scope.update(apply_rotary_pos_emb=stock))
    return model


def layers(
    name: str, work: str, batch: int, tokens: int, calls: int, options: Namespace
) -> Workload:
    """For a decode step, `tokens` are those that came before."""
    model, ids = decoder(SHAPES[name], options), token_ids(batch, tokens, options)

    def train(run: Any) -> Tensor:
        run.zero_grad()
        output = run(input_ids=ids, use_cache=False)[0]
        output.float().square().mean().backward()
        return output.detach()

    make_step = {
        "prefill": lambda: inference(input_ids=ids, use_cache=False),
        "training step": lambda: train,
        "decode step": partial(decode_step, model, *ids.shape, ids.shape[1] + 960),
    }[work]
    is_decode = work == "decode step"
    size = f"{batch} {'after' if is_decode else 'x'} {ids.shape[1]} tokens"
    peers = {"liger": use_liger} if name == "qwen3" else {}
    modes = MODES if is_decode else MODES[:2]
    return Workload(f"{SHAPES[name].title} {work}, {size}", model, make_step, calls, peers, modes)


def without_cudnn() -> Any:
    """Its attention plans anew for each length, and only the first version would pay for that."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def new_lengths(options: Namespace) -> Workload:
    """Each call has a length that the model has not seen, as in a server."""
    model, ids = decoder(SHAPES["qwen3"], options, whole=True).model, token_ids(1, 512, options)

    @without_cudnn()
    def step(lengths: Iterator[int], run: Any) -> Tensor:
        return inference(input_ids=ids[:, : next(lengths)], use_cache=False)(run)

    title = "Whole Qwen3-0.6B prefill, a new length each time"
    return Workload(title, model, lambda: partial(step, count(2)), 2, modes=("eager",))


def generate(options: Namespace) -> Workload:
    model, ids = decoder(SHAPES["qwen3"], options, whole=True), token_ids(1, 64, options)
    count = 2 if options.tiny else 16
    settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}

    @without_cudnn()
    def step(run: Any) -> Tensor:
        """Random weights leave the choice of tokens to rounding, so only the first is compared."""
        return run.generate(ids, attention_mask=torch.ones_like(ids), **settings).logits[0]

    title = f"Whole Qwen3-0.6B, generate {count} tokens"
    return Workload(title, model, lambda: step, 1, modes=("eager",))


def beside_liger(options: Namespace) -> Workload:
    """The stock model has all of Liger, which changes Qwen3 for the rest of the process."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    model, ids = decoder(SHAPES["qwen3"], options, whole=True).train(), token_ids(8, 2048, options)
    rope_jit.patch(patched_first := copy.deepcopy(model))
    for each in (model, patched_first):
        apply_liger_kernel_to_qwen3(model=each)

    def train(run: Any) -> Tensor:
        run.zero_grad()
        loss = run(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.detach()

    title = f"Whole Qwen3-0.6B with Liger, training step, 8 x {ids.shape[1]}"
    peers = {"patch first": lambda module: patched_first}
    return Workload(title, model, lambda: train, 1, peers, ("eager",))


WORKLOADS = {
    "qwen3-prefill": partial(layers, "qwen3", "prefill", 8, 2048, 5),
    "qwen3-train": partial(layers, "qwen3", "training step", 8, 2048, 3),
    "qwen3-train-short": partial(layers, "qwen3", "training step", 1, 512, 10),
    "qwen3-decode": partial(layers, "qwen3", "decode step", 1, 64, 20),
    **{
        f"{name}-{short}": partial(layers, name, work, batch, tokens, calls)
        for name in [*SHAPES][1:]
        for short, work, batch, tokens, calls in (
            ("prefill", "prefill", 1, 4096, 2),
            ("train", "training step", 1, 4096, 1),
            ("decode", "decode step", 8, 1024, 10),
        )
    },
    "new-lengths": new_lengths,
    "generate": generate,
    "beside-liger": beside_liger,
}
