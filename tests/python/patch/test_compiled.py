"""Whatever stands between a norm and its rotation, a model that compiled whole still does."""

import pytest
import torch

import rope_jit
from support.models import calls
from support.small_models import imported
from support.stand_ins import assert_same, heads
from support.versions import COMPILES_PATCHES

BETWEEN = [
    "v = super().double_of(v); k = super().normalised(v); v = turn(k, cos, sin)",
    "v.mul_(2); v += 1; v[0] = 0; kept.append(v); kept.extend([v])",
    "self.count.add_(1); self.last = v",
    "with torch.no_grad(), torch.autocast('cpu', enabled=False): v = v + 1",
    "for at, layer in enumerate([self.lin]): v = layer(v) + sum(each for each in (v, at))",
]
COMPILED = """
import torch
from support.stand_ins import ScaleNorm, turn

class Base(torch.nn.Module):
    def double_of(self, x):
        return 2 * x

    def normalised(self, x):
        return torch.nn.functional.rms_norm(x, (12,))

class Layer(Base):
    def __init__(self):
        super().__init__()
        self.norm, self.lin, self.count = ScaleNorm(12), torch.nn.Linear(12, 12), torch.zeros(1)

    def forward(self, x, cos, sin):
        v, kept = 2 * x, []
        q = self.norm(self.lin(x))
        {}
        return turn(q, cos, sin), v, *kept
"""


@pytest.mark.parametrize("line", BETWEEN)
def test_what_compiled_whole_still_does(line, tmp_path):
    name = f"between{BETWEEN.index(line)}.py"
    module, inputs = imported(tmp_path / name, COMPILED.format(line)).Layer(), heads()
    expected = module(*inputs)
    rope_jit.patch(module)
    torch.compiler.reset()
    before = calls("cpu")
    assert_same(torch.compile(module, fullgraph=True, backend="eager")(*inputs), expected)
    assert (calls("cpu") > before) == COMPILES_PATCHES
