"""Gradients are right or refused; the values of each option's are in test_cases.py."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rope_jit import apply
from rope_jit.compat import ixformer
from support.oracle import angle_table, assert_within_bound, engine_calls, polar, rms_norm, rotate

ANGLES = angle_table(8, 4)
TABLE = polar(ANGLES)


def leaf(*shape, device="cpu"):
    return torch.randn(*(shape or (2, 8, 3, 8)), device=device, requires_grad=True)


def test_overwriting_what_another_backward_needs_raises():
    y = leaf().exp()
    apply(y, table=TABLE, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_overwriting_a_table_before_the_backward_raises():
    table = TABLE.clone()
    y = apply(leaf(), table=table)
    table.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("norm", [False, True])
def test_what_made_an_unused_output_gets_no_gradient(norm, streams, device):
    tensors = [leaf(2, 8 // streams, 3, 8, device=device) for _ in range(2 * streams)]
    weights = [leaf(8, device=device) for _ in tensors if norm]
    options = {"norm": "per_head", "norm_weight": weights} if norm else {}
    options |= {"table": TABLE.to(device)} | ({"streams": 2} if streams > 1 else {})
    (q, k), inputs = apply(*tensors, **options), tensors + weights
    both = torch.autograd.grad(q.sum() + k.sin().sum(), inputs, retain_graph=True)
    k.sin().sum().backward()
    assert all(x.grad is None for x in inputs[::2])
    torch.testing.assert_close([x.grad for x in inputs[1::2]], both[1::2])


def test_the_expanded_gradient_of_a_sum_is_only_read(device):
    x, angles = leaf(device=device), ANGLES.to(device)
    one = torch.ones((), device=device)
    apply(x * 1, table=polar(angles), inplace=True).sum().backward(one)
    assert one == 1
    assert_within_bound(x.grad, rotate(torch.ones_like(x).double(), -angles))


@pytest.mark.parametrize("norm", [None, "per_head"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:1], lambda x: (x * 1).chunk(2)[0]])
def test_what_autograd_cannot_overwrite_is_refused_untouched(view, norm):
    x = view(leaf())
    q = torch.randn(x.shape)
    originals = q.clone(), x.detach().clone()
    with pytest.raises(RuntimeError, match="in place"):
        apply(q, x, table=TABLE, norm=norm, inplace=True)
    assert all(map(torch.equal, (q, x), originals))


def test_an_output_of_the_wrong_shape_is_refused_and_not_broadcast():
    with pytest.raises(ValueError, match="batch 2"):
        apply(leaf(1, 8, 3, 8), table=TABLE, out=torch.empty(2, 8, 3, 8))


def test_overwritten_values_get_no_gradient():
    old = leaf()
    out = apply(torch.randn(old.shape), table=TABLE, out=old * 1)
    out.sum().backward()
    assert not old.grad.any()


def test_only_tensors_that_want_a_gradient_get_one():
    k = leaf()
    q_out, k_out = apply(k.detach(), k, table=TABLE, rotate=(False, True))
    assert not q_out.requires_grad
    k_out.sum().backward()
    assert_within_bound(k.grad, rotate(torch.ones_like(k).double(), -ANGLES))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_shared_weight_alone_gets_the_sum_of_its_gradients(device, create_graph):
    q, k, grad = torch.randn(3, 2, 8, 3, 8, device=device)
    weight, angles = leaf(8, device=device), ANGLES.to(device)
    outputs = apply(q, k, table=polar(angles), norm="per_head", norm_weight=weight)
    (found,) = torch.autograd.grad(outputs, weight, (grad, grad), create_graph=create_graph)
    expected = ((rms_norm(q.double()) + rms_norm(k.double())) * rotate(grad.double(), -angles)).sum(
        (0, 1, 2)
    )
    assert_within_bound(found, expected, 2.0**-18)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_split_backward_is_one_launch_into_one_tensor():
    mixed = leaf(8, 2, 2, 5, 8)
    outputs = ixformer.fused_apply_split_rotary_pos_emb(mixed, torch.randn(8, 1, 1, 8))
    grads, before = [torch.randn_like(y) for y in outputs], engine_calls()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(outputs, mixed, grads)
    assert engine_calls() == before + 1
    assert not {"aten::copy_", "aten::cat", "aten::add"} & {e.name for e in profile.events()}


def test_checkpointing_recomputes_the_call():
    x = leaf()
    y = checkpoint(lambda t: apply(t, table=TABLE, norm="per_head"), x, use_reentrant=False)
    grad, exact = torch.randn_like(y), x.double()
    (expected,) = torch.autograd.grad(rotate(rms_norm(exact), ANGLES), exact, grad.double())
    assert_within_bound(torch.autograd.grad(y, x, grad)[0], expected, 2.0**-18)


def test_gradients_that_do_not_exist_are_refused():
    cache, slots = torch.empty(1, 16, 3, 8), torch.arange(16)
    with pytest.raises(ValueError, match="slots has no gradient"):
        apply(leaf(), table=TABLE, out=cache, slots=slots)
    with pytest.raises(ValueError, match="FP8 output has no gradient"):
        apply(leaf(), table=TABLE, out_dtype=torch.float8_e4m3fn)
    with torch.no_grad():
        assert not apply(leaf(), angles=leaf(8, 4)).requires_grad


@pytest.mark.parametrize("inplace", [False, True])
def test_an_out_scale_of_none_for_each_tensor_leaves_the_backward_alone(inplace):
    q, k = leaf(), leaf().detach()
    apply(q * 1, k, table=TABLE, out_scale=(None, None), inplace=inplace)[0].sum().backward()
    assert_within_bound(q.grad, rotate(torch.ones_like(q).double(), -ANGLES))


def test_a_backward_uses_lists_as_they_were_at_the_forward():
    x = leaf()
    options = {"split": [1, 3], "grid": [2, 3], "origin": [1, 2], "token_range": [2, 8]}
    options |= {"fused": [2, 1], "rotate": [True, False]}
    y = apply(x, table=TABLE, **options)
    for value in options.values():
        value.reverse()
    y.backward(y.detach())
    # A rotation keeps lengths, so this is the gradient of |x|^2 / 2.
    torch.testing.assert_close(x.grad, x.detach())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: apply(x[:, :4], table=TABLE, out=x[:, 2:6]),
        lambda x: apply(x, x, table=TABLE, norm="per_head", inplace=True),
        lambda x: apply(x, table=TABLE, out=x.detach()[:1].clone().expand_as(x)),
    ],
    ids=["shifted", "twice", "expanded"],
)
def test_overlapping_outputs_are_refused_in_every_mode(call, requires_grad, compiled):
    torch.compiler.reset()
    x = leaf().requires_grad_(requires_grad) * 1
    original = x.detach().clone()
    with pytest.raises((ValueError, RuntimeError), match=r"may overlap|memory of its own"):
        (torch.compile(call, backend="aot_eager") if compiled else call)(x)
    assert torch.equal(x, original)
