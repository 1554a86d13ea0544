"""How often `patch` has to prove or plan anything. Counts stand in for the host's time."""

import copy
import sys

import pytest
import torch

import rope_jit
from rope_jit._patch.recognise.sandbox import Sandbox
from rope_jit._patch.run import programs
from support.models import calls
from support.small_models import build, decoder
from support.stand_ins import Calls, Decodes, assert_same, heads, turn


@pytest.fixture
def proofs(monkeypatch):
    made, run = [], Sandbox.run
    monkeypatch.setattr(Sandbox, "run", lambda *given: made.append(None) or run(*given))
    return made


@pytest.mark.skipif(torch.__version__ < "2.10", reason="without the exchange API, more is Python")
@pytest.mark.parametrize(("name", "most"), [("llama", 18), ("qwen3", 30), ("persimmon", 90)])
@torch.no_grad()
def test_a_repeated_decode_step_takes_the_short_path(name, most, proofs, monkeypatch):
    model, _ = build(name, "cpu")
    rope_jit.patch(model)
    token, ours = torch.tensor([[3]]), []
    cache = model(torch.tensor([[1, 2]])).past_key_values
    model(token, past_key_values=cache)
    proofs.clear()
    monkeypatch.setattr(programs, "planned", lambda *given: pytest.fail("it plans again"))

    def note(frame, event, value):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("rope_jit._patch"):
            ours.append(frame.f_code.co_name)

    before = calls("cpu")
    sys.setprofile(note)
    try:
        model(token, past_key_values=cache)
    finally:
        sys.setprofile(None)
    assert (len(proofs), calls("cpu") - before) == (0, 2)
    assert len(ours) / 2 <= most, ours


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@torch.no_grad()
def test_a_new_length_needs_no_proof(name, proofs):
    model, _ = build(name, "cpu")
    batches = [torch.randint(32, (3, tokens)) for tokens in (5, 9, 200, 3, 2)]
    expected = [model(ids)[0] for ids in batches]
    rope_jit.patch(model)
    model(batches[0])
    proofs.clear()
    assert_same([model(ids)[0] for ids in batches], expected)
    assert not proofs


@torch.no_grad()
def test_the_norms_of_q_and_k_share_a_proof_only_while_they_are_alike(proofs):
    (stock, _), ids = decoder("qwen3", num_key_value_heads=2), torch.randint(32, (3, 7))
    patched = copy.deepcopy(stock)
    rope_jit.patch(patched)
    proofs.clear()
    assert_same(patched(ids)[0], stock(ids)[0])
    assert len(proofs) == 2  # One of the norm, and one of the rotation.
    for model in (stock, patched):
        for name, module in model.named_modules():
            if name.endswith("k_norm"):
                module.variance_epsilon = 0.5
    assert_same(patched(ids)[0], stock(ids)[0])
    assert len(proofs) == 3


@torch.no_grad()
def test_a_setting_that_changes_at_each_step_soon_costs_no_proof(proofs):
    stock, patched, (_, cos, sin) = Decodes(), Decodes(), heads(600)
    report = rope_jit.patch(patched)
    proofs.clear()
    for _ in range(600):
        x = heads(1)[0]
        assert_same(patched(x, cos, sin), stock(x, cos, sin))
    assert len(proofs) < 30
    assert "changes at nearly every call" in report.left[""]


def turn_unless_square(x, cos, sin):
    return turn(x, cos, -sin if x.shape[0] == x.shape[1] else sin)


@torch.no_grad()
def test_a_function_that_compares_sizes_is_proved_again_where_they_are_equal():
    stock, patched = Calls(turn_unless_square), Calls(turn_unless_square)
    rope_jit.patch(patched)
    for tokens in (7, 2):
        inputs = heads(tokens)
        assert_same(patched(*inputs), stock(*inputs))
