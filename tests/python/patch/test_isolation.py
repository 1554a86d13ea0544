"""`patch` leaves the program alone, and the code that runs is the model's code."""

import gc
import random
import sys
import weakref

import pytest
import torch
from torch import nn

import rope_jit
from support.models import calls
from support.small_models import build, imported
from support.stand_ins import Calls, Decodes, Normed, ScaleNorm, assert_same, heads, turn


class Pops(Normed):
    def forward(self, x, cos, sin):
        return turn(self.norm(x + self.skips.pop()), cos, sin)


def test_no_call_of_the_models_is_made_but_by_the_model():
    module = Pops(ScaleNorm(12))
    module.skips = [1.0, 2.0, 3.0]
    rope_jit.patch(module)
    assert module.skips == [1.0, 2.0, 3.0]
    module(*heads())
    assert module.skips == [1.0, 2.0]


def test_a_functions_own_cache_gets_only_the_models_tables():
    def cached(x, cos, sin, cache={}):  # noqa: B006
        return turn(x, *cache.setdefault(x.dtype, (cos, sin)))

    module, inputs = Calls(cached), heads()
    rope_jit.patch(module)
    assert cached.__defaults__ == ({},)
    assert_same(module(*inputs), turn(*inputs))
    assert cached.__defaults__[0][torch.float32][0] is inputs[1]


def test_no_random_generator_is_used_or_set(monkeypatch):
    """Saving and restoring one would make another thread draw the same numbers twice."""
    module, inputs = Normed(ScaleNorm(12)), [heads(tokens) for tokens in (1, 2, 9)]
    states = torch.get_rng_state(), random.getstate()
    for name in ("set_rng_state", "manual_seed"):
        for owner in (torch, torch.random):
            monkeypatch.setattr(owner, name, lambda *given: pytest.fail("it sets the generator"))
    report = rope_jit.patch(module)
    for each in inputs:
        module(*each)
    assert "fused" in report.replaced[""]
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


def test_it_works_in_a_thread_that_outlives_the_main_one(run_python):
    source = """
        import threading
        import rope_jit
        from support.stand_ins import Normed, ScaleNorm, heads

        module = Normed(ScaleNorm(12))
        report = rope_jit.patch(module)

        def serve():
            threading.main_thread().join()
            module(*heads())
            print(rope_jit.statistics().host_calls, report)

        threading.Thread(target=serve).start()
        """
    assert run_python(source).stdout.startswith("1 replaced in 1 module")


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("without_collector")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_no_tensor_outlives_its_call(mode):
    module, seen = Decodes(), []
    rope_jit.patch(module)
    for _ in range(20):
        x, (_, cos, sin) = heads(1)[0], heads(32)
        with mode():
            seen += map(weakref.ref, (x, cos, module(x, cos, sin), module.cache[0]))
    module.cache = x = cos = None
    assert not any(each() is not None for each in seen)


def test_a_report_does_not_keep_its_model():
    model, inputs = build("qwen3", "cpu")
    report = rope_jit.patch(model)
    model(**inputs)
    weights = [weakref.ref(each) for each in model.parameters()]
    del model
    gc.collect()
    assert not any(each() is not None for each in weights)
    assert len(report.replaced) == 2


SOURCE = """
import torch

def rotate(x, cos, sin):
    return x * cos + torch.cat([-x[..., 6:], x[..., :6]], -1) * sin

class Layer(torch.nn.Module):
    def forward(self, x, cos, sin, bias=None):
        q = rotate(x, cos, sin)
        return q[:, 1:] if bias is None else q + bias
"""


@pytest.mark.parametrize(
    "edit", [("is None", "is not None"), ("[:, 1:]", "[:, :1]"), ("if bias", "if not bias")]
)
def test_a_file_that_was_edited_after_its_import_is_not_run(edit, tmp_path):
    module, inputs = imported(tmp_path / "edited.py", SOURCE).Layer(), heads()
    expected = module(*inputs)
    (tmp_path / "edited.py").write_text(SOURCE.replace(*edit))
    report = rope_jit.patch(module)
    assert_same(module(*inputs), expected)
    assert "its file has changed" in report.left[""]


@pytest.mark.parametrize(("name", "edit"), [("forward", "q[:, 1:]"), ("rotate", "x * cos")])
def test_code_that_is_reloaded_in_place_runs_and_is_patched_again(name, edit, tmp_path):
    """As IPython's autoreload does it."""
    old = imported(tmp_path / "old.py", SOURCE)
    new = imported(tmp_path / "new.py", SOURCE.replace(edit, f"-{edit}"))
    module, inputs = old.Layer(), heads()
    rope_jit.patch(module)
    module(*inputs)
    for program in (old, new):
        program.forward = program.Layer.forward
    getattr(old, name).__code__ = getattr(new, name).__code__
    with pytest.warns(RuntimeWarning, match="patch again") as caught:
        assert_same([module(*inputs), module(*inputs)], [new.Layer()(*inputs)] * 2)
    assert len(caught) == 1
    report = rope_jit.patch(module)
    assert_same(module(*inputs), new.Layer()(*inputs))
    assert bool(report.replaced) == (name == "forward")


class Doubles(nn.Module):
    def forward(self, x):
        return 2 * x


class NamesItsClass(Doubles):
    def forward(self, x, cos, sin):
        return turn(super(self.__class__, self).forward(x), cos, sin)


class CountsInItsClass(nn.Module):
    count = 0

    def forward(self, x, cos, sin):
        type(self).count += 1
        return turn(x, cos, sin) * CountsInItsClass.count


class ReadsItsLocals(Normed):
    def __init__(self):
        super().__init__(nn.RMSNorm(12))

    def forward(self, x, cos, sin):
        q = self.norm(x)
        return turn(q, cos, sin) + eval("q + 1")


@pytest.mark.parametrize("cls", [NamesItsClass, CountsInItsClass, ReadsItsLocals])
def test_code_that_looks_at_itself_sees_no_patch(cls):
    module, inputs, results = cls(), heads(), []
    for step in (lambda module: None, rope_jit.patch):
        CountsInItsClass.count, report = 0, step(module)
        results.append(module(*inputs))
    assert_same(*results)
    assert "class of `self`" in report.left[""] or "its own variables" in report.left[""]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters came with Python 3.12")
def test_functions_with_type_parameters_are_taken(tmp_path):
    text = SOURCE.replace("rotate(x, cos, sin):", "rotate[T](x: T, cos, sin) -> T:")
    text = text.replace("forward(self, x,", "forward[T](self, x: T,")
    module, inputs = imported(tmp_path / "generic.py", text).Layer(), heads()
    expected, before = module(*inputs), calls("cpu")
    rope_jit.patch(module)
    assert_same((module(*inputs), calls("cpu")), (expected, before + 1))
