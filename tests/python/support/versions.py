"""What differs on the older versions of PyTorch that `./run pytorch` tests."""

import pytest
import torch

IS_OLDEST = torch.__version__ < "2.7"
# Before this version, a compiled model runs its own code even when it is patched.
COMPILES_PATCHES = torch.__version__ >= "2.11"


def when_compiled(launches):
    """The launches to expect of a patched model under torch.compile."""
    return launches if COMPILES_PATCHES else 0


def not_on_oldest(reason):
    """Skips a test for something that PyTorch 2.6 cannot do."""
    return pytest.mark.skipif(IS_OLDEST, reason=f"PyTorch 2.6 {reason}")
