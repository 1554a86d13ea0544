"""bench/peers.py must time the very calls that `rope-jit bench` names."""

import dataclasses

import pytest
from command import ROOT, clean_environment


@pytest.fixture
def workloads(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.setenv("PATH", clean_environment()["PATH"])
    monkeypatch.setattr("timing.DEVICE", "cpu")
    return pytest.importorskip("workloads")


def test_every_workload_agrees_with_its_formula(workloads):
    table = workloads.load() | workloads.load_sweep()
    assert {"wan-shard", "packed/4096/backward", "window/192-r64-o128-half"} <= table.keys()
    for work in table.values():
        small = dataclasses.replace(work, tokens=min(work.tokens, 3), rows=min(work.rows, 128))
        tensors = small.inputs()
        expected = small.expected(tensors)
        error = workloads.error(small.ours(tensors, small.weights), expected)
        assert error <= workloads.ROUNDED_ONCE, work.name


def test_sweep_cases_keep_their_memory_order(workloads):
    table = workloads.load_sweep(["layout", "misaligned"])
    strides = {
        "layout/bhsd-64-half": (32 * 3 * 64, 64, 3 * 64, 1),
        "layout/sbhd-64-half": (32 * 64, 4 * 32 * 64, 64, 1),
        "layout/fused-qkv-64-half": (3 * 48 * 64, 48 * 64, 64, 1),
    }
    for name, wanted in strides.items():
        assert dataclasses.replace(table[name], tokens=3).inputs()[0].stride() == wanted
    shifted = dataclasses.replace(table["misaligned/shifted-half"], tokens=3)
    assert shifted.inputs()[0].data_ptr() % 4 == 2
