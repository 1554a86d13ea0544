"""A PyTorch without one of its private names loses one feature at most."""

import re
from pathlib import Path

import pytest
import torch

import rope_jit
from rope_jit import _internals, apply


def test_one_module_names_what_is_private():
    private = re.compile(r"\b(torch|forward_ad)[\w.]*\._[a-zA-Z]|\._base\b|attr\(\"_[a-zA-Z]")
    python = Path(_internals.__file__).resolve().parents[1]
    sources = [*python.glob("rope_jit/**/*.py"), *python.glob("native/*.cpp")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["_internals.py"]


def test_import_and_calls_work_without_the_names_of_a_warm_call(run_python):
    run_python(
        """
        import torch
        import pytest
        from torch.autograd import forward_ad

        # PyTorch needs them itself, so they are gone only while the package looks for them.
        with pytest.MonkeyPatch.context() as change:
            for name in (
                "_len_torch_dispatch_stack", "_is_torch_function_mode_enabled", "_is_tracing",
                "_are_functorch_transforms_active", "_increment_version", "_cuda_getDevice",
            ):
                change.delattr(torch._C, name, raising=False)
            change.delattr(forward_ad, "_current_level")
            from rope_jit import apply
        from support.cases import CASES

        for build in CASES.values():
            case = build("cpu")
            for requires_grad in (False, True):
                inputs = case.inputs("cpu", requires_grad=requires_grad)
                case.check(inputs, case.ours(*inputs))
        x = torch.ones(1, 1, 2)
        apply(x, angles=torch.ones(1, 1), inplace=True)
        assert x._version > 0
        with forward_ad.dual_level():
            y = forward_ad.unpack_dual(apply(forward_ad.make_dual(x, x), angles=torch.ones(1, 1)))
        torch.testing.assert_close(y.tangent, y.primal)
        """
    )


def test_a_missing_name_stops_only_its_feature_and_names_the_version(monkeypatch):
    _internals.private.cache_clear()
    monkeypatch.delattr(torch._C._autograd, "_get_creation_meta")
    monkeypatch.delattr(torch.utils._python_dispatch, "_disable_current_modes")
    x, rope = torch.ones(2, 1, 1, 2, requires_grad=True) * 1, rope_jit.Rope(2, theta=78)
    assert rope(x, inplace=True).grad_fn is not None
    version = re.escape(torch.__version__)
    with pytest.raises(RuntimeError, match=f"a view .*_get_creation_meta, which PyTorch {version}"):
        apply(x[:1], angles=torch.ones(1, 1), inplace=True)
