"""Calls beside their formulas. Each case is run eagerly, compiled, and in a CUDA graph."""

from support.cases import (  # noqa: F401
    of_apply,
    of_diffusion,
    of_flash_attn,
    of_hugging_face,
    of_megatron,
    of_serving,
)
from support.cases.case import CASES

__all__ = ["CASES"]
