"""What `apply` does beyond its values: outputs, errors, and life among PyTorch's features."""

import contextlib

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import rope_jit
from rope_jit import apply
from support.oracle import (
    angle_table,
    assert_within_bound,
    engine_calls,
    ladder,
    polar,
    rms_norm,
    rotate,
)

ANGLES = angle_table(8, 4)
TABLE = polar(ANGLES)


def sample(device="cpu"):
    x = torch.randn(2, 8, 3, 8, device=device)
    return x, rotate(x.double(), ANGLES.to(device))


def test_paged_fp8_cache_is_written_in_the_launch_that_rotates_q(device):
    q, k, v = torch.randn(3, 5, 2, 8, device=device, dtype=torch.bfloat16)
    v[0, 0, 0] = 1000
    weight, angles = torch.rand(8, device=device) + 0.5, ANGLES.to(device)
    exact = [rotate(rms_norm(x.double(), weight), angles[:5]) for x in (q, k)]
    caches = torch.ones(2, 3, 4, 2, 8, device=device).to(torch.float8_e4m3fn)
    before = engine_calls()
    outputs = apply(
        *(q, k, v),
        table=polar(angles),
        rotate=(True, True, False),
        norm="per_head",
        norm_weight=weight,
        out=(q, *caches),
        out_scale=(None, 0.25, torch.tensor(2.0, device=device)),
        slots=torch.tensor([9, -1, 0, -12, 5], device=device),
        to_slots=(False, True, True),
    )
    assert engine_calls() == before + 1
    assert outputs[0] is q
    assert_within_bound(q, exact[0], 2.0**-19)
    rows = caches.flatten(1, 2).float()
    written = rows[:, [9, 0, 5]].to(torch.float8_e4m3fn)
    assert_within_bound(written[0], exact[1][[0, 2, 4]] / 0.25, 2.0**-19)
    assert_within_bound(written[1], (v[[0, 2, 4]].double() / 2).clamp(-448, 448))
    assert (rows[:, [1, 2, 3, 4, 6, 7, 8, 10, 11]] == 1).all()


def test_the_number_of_threads_changes_no_bit():
    x, weight = torch.randn(3, 701, 8, 128, requires_grad=True), torch.rand(128, requires_grad=True)
    table, before, results = polar(angle_table(701, 64)), torch.get_num_threads(), []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        y = apply(x, table=table, norm="per_head", norm_weight=weight)
        results.append((y, *torch.autograd.grad(y, (x, weight), x)))
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_new_outputs_follow_the_inputs_memory_order_or_out_layout():
    x = torch.randn(2, 8, 3, 8).transpose(1, 2)
    assert apply(x, table=TABLE, layout="bhsd").stride() == x.stride()
    assert apply(x, table=TABLE, layout="bhsd", out_layout="bhsd").is_contiguous()
    y = apply(x, table=TABLE, layout="bhsd", out_layout="sbhd")
    assert y.permute(2, 0, 1, 3).is_contiguous()


@pytest.mark.parametrize(
    ("typed", "meant"), [("interleave", "interleaved"), ("position_ids", "positions")]
)
def test_a_misspelt_option_suggests_the_nearest(typed, meant):
    with pytest.raises(TypeError, match=rf"no option '{typed}'; did you mean '{meant}'\?$"):
        apply(sample()[0], table=TABLE, **{typed: True})


IDS = torch.zeros(8, dtype=torch.int64)
WRONG = [
    (ValueError, "give cos and sin", {"table": None}),
    (ValueError, "cos is given without sin", {"table": None, "cos": ANGLES}),
    (ValueError, "table and angles exclude", {"angles": ANGLES}),
    (ValueError, "positions and offset exclude", {"positions": IDS, "offset": 1}),
    (ValueError, "origin is given without grid", {"origin": (1, 0, 0)}),
    (ValueError, "layout is 'bsdh'", {"layout": "bsdh"}),
    (ValueError, "layout 'thd' takes", {"layout": "thd"}),
    (ValueError, "norm is 'rms'", {"norm": "rms"}),
    (ValueError, "norm_weight is given without norm", {"norm_weight": torch.ones(8)}),
    (ValueError, "rotate has 2 items", {"rotate": (True, False)}),
    (ValueError, "fused is .1, 1.", {"fused": (1, 1)}),
    (ValueError, "head_dim is 5", {"head_dim": 5}),
    (ValueError, "makes 3 pairs", {"rotary_dim": 6}),
    (ValueError, "out_dtype describes new outputs", {"out_dtype": torch.float16}),
    (ValueError, "inplace and out", {"out": torch.empty(2, 8, 3, 8)}),
    (ValueError, "scale is 2", {"scale": 2.0}),
    (TypeError, "offset must be an int, not float", {"offset": 1.5}),
    (TypeError, "table must be a tensor, not list", {"table": [1.0]}),
    (TypeError, "table is torch.uint8", {"table": torch.ones(8, 8, dtype=torch.uint8)}),
    (TypeError, "position ids", {"positions": IDS.float()}),
    (TypeError, "grid must be an int, not Tensor", {"grid": (IDS[0], 2, 2)}),
]


@pytest.mark.parametrize("route", ["eager", "autograd", "meta"])
@pytest.mark.parametrize(("kind", "message", "options"), WRONG, ids=[row[1] for row in WRONG])
def test_wrong_options_are_named_before_anything_is_written(route, kind, message, options):
    x = sample()[0].requires_grad_(route == "autograd").clone()
    original = x.detach().clone()
    options = {"table": TABLE, "inplace": True, **options}
    if route == "meta":
        x = x.to("meta")
        options = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in options.items()}
    with pytest.raises(kind, match=message):
        apply(x, **options)
    assert route == "meta" or torch.equal(x, original)


def test_wrong_tensors_are_refused():
    x = sample()[0]
    for kind, message, tensors, options in [
        (ValueError, "tensors has 0 items", (), {}),
        (ValueError, "tensors has 7 items", (x,) * 7, {}),
        (TypeError, "must be a tensor, not NoneType", (x, None), {}),
        (TypeError, "fp64", (x.double(),), {}),
        (ValueError, "7 dimensions", (x[None, None, None],), {}),
        (ValueError, "does not fit 64 bits", (x,), {"offset": 2**70}),
        (ValueError, "overlap|share", (x, x), {"inplace": True}),
        (ValueError, "8 rows", (x,), {"offset": 1}),
        (ValueError, "memory of its own", (x[:1].expand(2, -1, -1, -1),), {"inplace": True}),
        (ValueError, "pass it in out", (x,), {"slots": IDS}),
        (ValueError, "out_layout is 'dhsb'", (x,), {"out_layout": "dhsb"}),
    ]:
        with pytest.raises(kind, match=message):
            apply(*tensors, table=TABLE, **options)


def test_lazily_conjugated_and_negated_views_keep_their_meaning(device):
    x, _ = sample(device)
    angles = ANGLES.to(device)
    table, backwards = polar(angles).conj(), rotate(x.double(), -angles)
    assert table.imag.is_neg()
    assert_within_bound(apply(x, table=table), backwards)
    assert_within_bound(apply(x, cos=table.real, sin=table.imag), backwards)
    negated = torch.complex(x, x).conj().imag
    assert_within_bound(apply(negated, table=table), -backwards)
    with pytest.raises(ValueError, match="lazily negated"):
        apply(negated, table=table, inplace=True)


def test_writing_raises_the_version_of_outputs_alone():
    x, out = sample()[0], torch.empty(2, 8, 3, 8)
    apply(x, table=TABLE, out=out)
    assert (x._version, out._version) == (0, 1)
    assert apply(x, table=TABLE, inplace=True) is x
    assert x._version == 1


@pytest.mark.parametrize("context", ["inference_mode", "autocast", "default_device"])
def test_results_are_the_same_under(context, device):
    contexts = {
        "inference_mode": torch.inference_mode,
        "autocast": lambda: torch.autocast(device, torch.bfloat16),
        "default_device": lambda: torch.device("meta"),
    }
    (x, expected), table = sample(device), TABLE.to(device)
    with contexts[context]():
        y = apply(x, table=table)
        z = apply(x.clone(), table=table, inplace=True)
    assert y.dtype == torch.float32
    assert_within_bound(y, expected)
    assert torch.equal(y, z)


def test_a_dispatch_mode_sees_one_operator():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    seen, (x, expected) = [], sample()
    with Recorder():
        y = apply(x, table=TABLE)
    assert seen == ["rope_jit.apply.default"]
    assert_within_bound(y, expected)


def test_a_wrapper_subclass_gets_to_handle_the_call():
    x, expected = sample()
    y = apply(TwoTensor(x, -x), table=TABLE)
    assert_within_bound(y.a, expected)
    assert_within_bound(y.b, -expected)


def test_fake_tensors_launch_nothing_and_take_a_grid_from_the_host():
    before = rope_jit.statistics()
    with FakeTensorMode():
        x = torch.empty(2, 8, 3, 12, device="meta", dtype=torch.bfloat16)
        grid, table = torch.tensor([[2, 2, 2]]), torch.empty(4, 12, device="meta")
        y = apply(x, table=table, grid=grid, out_dtype=torch.float32)
    assert (y.shape, y.dtype, y.device) == (x.shape, torch.float32, x.device)
    assert rope_jit.statistics() == before


def test_arrays_and_numbers_of_numpy_are_taken():
    array = sample()[0].numpy()
    frequencies = ladder(4)
    expected = rotate(torch.tensor(array).double(), torch.arange(3, 11)[:, None] * frequencies)
    assert apply(array, frequencies=frequencies.numpy(), offset=np.int64(3), inplace=True) is array
    assert_within_bound(torch.tensor(array), expected, 2.0**-19)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
def test_a_jit_trace_holds_the_call_and_not_its_result():
    traced = torch.jit.trace(lambda x: apply(x, table=TABLE), sample()[0])
    x, expected = sample()
    assert_within_bound(traced(x), expected)


@pytest.mark.parametrize("route", ["eager", "autograd", "mode"])
@pytest.mark.parametrize("name", ["inplace", "interleaved", "conjugate", "round_robin", "rotate"])
def test_a_flag_is_a_number_and_never_a_string(name, route):
    def call(value):
        x = original.clone().requires_grad_(route == "autograd") * 1
        with torch.device("cpu") if route == "mode" else contextlib.nullcontext():
            return apply(x, table=TABLE.conj() if route == "mode" else TABLE, **{name: value}), x

    original = sample()[0]
    with pytest.raises(TypeError, match=f"{name} must be a bool, not str"):
        call("False")
    for truth, spellings in ((False, (0, np.False_)), (True, (1, np.True_))):
        for value in spellings:
            assert all(map(torch.equal, call(value), call(truth)))


def test_flags_for_each_tensor_are_checked_and_inplace_is_not_one_of_them():
    q, k = sample()[0], sample()[0]
    with pytest.raises(TypeError, match="inplace must be a bool, not tuple"):
        apply(q, k, table=TABLE, inplace=(True, False))
    with pytest.raises(TypeError, match="to_slots must be a bool, not str"):
        apply(q, table=TABLE, out=k, slots=torch.arange(16), to_slots=["no"])
