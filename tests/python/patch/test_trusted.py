"""Each function of another library that `patch` trusts does what its row says."""

import copy
import importlib
import sys
import types

import pytest
import torch

import rope_jit
from rope_jit._patch.recognise import trusted
from support.models import calls
from support.small_models import build, counted, gradients
from support.stand_ins import Calls, assert_same, heads, turn


def function_of(row):
    return getattr(pytest.importorskip(row.module), row.name)


@pytest.fixture
def rank_one_of_two():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def xfuser(monkeypatch):
    """It needs a GPU to start, so this is only a package of its name."""
    module = types.ModuleType("xfuser.core.distributed")
    text = "def get_sequence_parallel_{}(): return GROUP.pop('{}', None) or 1"
    exec("\n".join(text.format(name, name) for name in ("rank", "world_size")), vars(module))
    module.GROUP = {}
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.mark.usefixtures("rank_one_of_two", "xfuser")
@pytest.mark.parametrize(
    "row", [row for row in trusted.ROWS if row.formula is None], ids=lambda row: row.name
)
def test_a_getter_may_be_called_by_a_rotary_function(row):
    getter = function_of(row)

    def rotate(x, cos, sin):
        start = 2 if getter() else 0
        turned = torch.cat([-x[..., 6:], x[..., :6]], -1)
        return x * cos[start : start + 7] + turned * sin[start : start + 7]

    module, inputs = Calls(rotate), (heads()[0], *heads(9)[1:])
    report = rope_jit.patch(module)
    assert_same(module(*inputs), rotate(*inputs))
    assert report.replaced == {"": "rotate of Calls"}


def test_a_getter_is_asked_at_each_call(xfuser):
    def rotate(x, cos, sin):
        start = xfuser.get_sequence_parallel_rank()
        turned = torch.cat([-x[..., 6:], x[..., :6]], -1)
        return x * cos[start : start + 7] + turned * sin[start : start + 7]

    module, inputs = Calls(rotate), (heads()[0], *heads(12)[1:])
    report = rope_jit.patch(module)
    for rank in (1, 5, 1):
        xfuser.GROUP = types.SimpleNamespace(pop=lambda *given, rank=rank: rank)
        assert_same(module(*inputs), rotate(*inputs))
    assert report.replaced == {"": "rotate of Calls"}


def test_a_function_that_only_has_a_trusted_name_is_not_trusted(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: asked.append(1) or 0)
    module = Calls(lambda x, cos, sin: turn(x, cos[torch.distributed.get_rank() :], sin))
    rope_jit.patch(module)
    module(*heads())
    assert asked == [1]


@pytest.mark.parametrize(
    "row", [r for r in trusted.ROWS if r.module == "comfy_kitchen"], ids=lambda row: row.name
)
@pytest.mark.parametrize("table", [(1, 1, 7), (2, 1, 7), (1, 3, 1)])
@torch.no_grad()
def test_comfy_kitchens_kernels(row, table, device):
    function, count = function_of(row), row.formula.__code__.co_argcount - 1
    inputs = (
        *torch.randn(count, 2, 3, 7, 16, device=device).bfloat16(),
        torch.randn(*table, 8, 2, 2, device=device),
    )
    module, expected = Calls(function), function(*inputs)
    rope_jit.patch(module)
    before = calls(device)
    torch.testing.assert_close([module(*inputs), row.formula(*inputs)], [expected] * 2)
    assert calls(device) == before + 1


def use_liger(model, monkeypatch):
    """As `Trainer(use_liger_kernel=True)` does it, and undone with the test."""
    liger = pytest.importorskip("liger_kernel.transformers.monkey_patch")
    source = importlib.import_module(type(model).__module__)
    for name, value in list(vars(source).items()):
        monkeypatch.setattr(source, name, value)
    liger._apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*rope_jit")
@pytest.mark.parametrize("first", [True, False], ids=["liger-first", "patch-first"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "olmo2"])
def test_ours_runs_in_the_place_of_liger(name, first, monkeypatch):
    model, inputs = build(name, "cuda")
    theirs = copy.deepcopy(model)
    report = None if first else rope_jit.patch(model)
    for each in (theirs, model):
        use_liger(each, monkeypatch)
    report = report or rope_jit.patch(model)
    expected, (output, launches) = theirs(**inputs)[0], counted(model, inputs, "cuda")
    assert_same(output, expected)
    assert_same(gradients(model, output), gradients(theirs, expected))
    assert (launches, report.left) == (2, {})
    assert ("fused" in repr(report)) == (name != "llama")


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [(7,), (1, 7), (2, 7)])
@pytest.mark.parametrize("columns", [16, 8])
def test_ligers_rotation_is_its_formula(rows, columns):
    (row,) = [each for each in trusted.ROWS if each.formula is trusted.liger_rotation]
    q, k = (torch.randn(2, 7, n, 16, device="cuda").transpose(1, 2) for n in (4, 2))
    tables = torch.randn(2, *rows, columns, device="cuda")
    expected = row.formula(q, k, *tables)
    torch.testing.assert_close(function_of(row)(q.clone(), k.clone(), *tables), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["llama", "gemma", "none"])
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_ligers_norm_is_its_formula(mode, offset):
    (row,) = [each for each in trusted.ROWS if each.formula is trusted.liger_norm]
    x = torch.randn(2, 7, 3, 16, device="cuda").transpose(1, 2)
    for weight in (torch.randn(16, device="cuda"), None):
        theirs = function_of(row).apply(x, weight, 0.1, offset, mode)
        torch.testing.assert_close(row.formula(x, weight, 0.1, offset), theirs, check_stride=True)


def test_another_release_of_liger_is_left_and_named(monkeypatch):
    module = types.ModuleType("liger_kernel.transformers.rope")
    exec("def liger_rotary_pos_emb(q, k, cos, sin): return -q, -k", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(trusted.metadata, "version", lambda name: "0.1.0")
    monkeypatch.setattr(trusted, "distrust", trusted.distrust.__wrapped__)
    caller, (q, cos, sin) = Calls(module.liger_rotary_pos_emb), heads()
    report = rope_jit.patch(caller)
    assert_same(caller(q, q, cos, sin), (-q, -q))
    assert "liger-kernel 0.1.0 is not among the releases" in report.left[""]
