"""A compiled drop-in does not mistake a table with a column per pair for a partial rotation."""

import pytest
import torch

from rope_jit.compat.liger import liger_rotary_pos_emb
from rope_jit.compat.transformers import apply_rotary_pos_emb
from support.oracle import angle_table, assert_within_bound, per_channel, rotate
from support.versions import IS_OLDEST


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("function", [liger_rotary_pos_emb, apply_rotary_pos_emb])
def test_a_partial_table_passes_and_one_of_pairs_stops(function, backend):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend, dynamic=False)
    q, k = torch.randn(2, 1, 5, 2, 16)

    def call(angles):
        return compiled(q, k, angles.cos().float()[None], angles.sin().float()[None], None, 2)[0]

    partial = per_channel(angle_table(5, 4), False)
    assert_within_bound(call(partial), rotate(q.double(), angle_table(5, 4)))
    partial[3] = torch.nan
    assert call(partial)[0, 3, :, :8].isnan().all()
    if IS_OLDEST and backend == "inductor":  # It drops assertions.
        assert call(angle_table(5, 8))[..., :8].isnan().all()
        return
    with pytest.raises(RuntimeError, match="do not repeat"):
        call(angle_table(5, 8))
