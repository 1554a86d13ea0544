"""An exported graph names an operator and holds its arguments, so both keep their meaning."""

import pytest
import torch

from rope_jit import apply
from support import ROOT
from support.oracle import angle_table, assert_within_bound, ladder, rotate

OPTIONS = "Tensor[] operands, SymInt[] ints, float[] floats, str form"


@pytest.mark.parametrize("overload", ["", ".host_grid"])
def test_operators_keep_the_schemas_of_the_first_release(overload):
    for name, signature in {
        "apply": f"(Tensor[] tensors, {OPTIONS}) -> Tensor[]",
        "apply_into": f"(Tensor(a!)[] outputs, Tensor?[] inputs, {OPTIONS}) -> ()",
        "backward": f"(Tensor[] grads, Tensor[] tensors, bool weight_grads, {OPTIONS}) -> Tensor[]",
    }.items():
        operator = getattr(getattr(torch.ops.rope_jit, name), overload[1:] or "default")
        assert str(operator._schema) == f"rope_jit::{name}{overload}{signature}"


def test_a_form_of_the_first_release_means_the_same():
    q, k = torch.randn(2, 1, 3, 2, 8)
    (cos, sin), weight = torch.randn(2, 9, 4), torch.randn(8)
    form = (
        "(('cos', 'Tensor'), ('sin', 'Tensor'), ('offset', 'int'), ('interleaved', True), "
        "('norm', '=per_head'), ('norm_weight', ('Tensor', None)), ('norm_eps', 'float'), "
        "('out_dtype', 'torch.float16'))"
    )
    found = torch.ops.rope_jit.apply([q, k], [cos, sin, weight], [5], [0.5], form)
    norm = {"norm": "per_head", "norm_weight": (weight, None), "norm_eps": 0.5}
    options = {"offset": 5, "interleaved": True, "out_dtype": torch.float16}
    torch.testing.assert_close(tuple(found), apply(q, k, cos=cos, sin=sin, **norm, **options))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="PyTorch 2.11 wrote the file")
def test_a_graph_that_version_0_2_exported_gives_the_same_results():
    """It holds hints, a rotary_dim of 0, an unused norm_eps and heads that `out` alone repeats."""
    graph = torch.export.load(ROOT / "tests/formats/release-0.2.0.pt2").module()
    q, k, wide = torch.randn(1, 3, 4, 8), torch.randn(1, 3, 2, 8), torch.zeros(1, 3, 4, 8)
    angles, ids = angle_table(3, 4), torch.tensor([2, 0, 1])
    cos, sin = (table.repeat(1, 2).float() for table in (angles.cos(), angles.sin()))
    found = (*graph(q, k, cos, sin, ids, wide), wide)
    calls = [(q, angles), (k, angles), (q, angles[ids]), (q, torch.arange(3)[:, None] * ladder(4))]
    for y, (x, own) in zip(found, [*calls, (k.repeat_interleave(2, 2), angles)], strict=True):
        assert_within_bound(y, rotate(x.double(), own), 2.0**-19)
