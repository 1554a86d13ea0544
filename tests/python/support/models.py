"""What the tests of Rope and patch share."""

import torch

import rope_jit


def calls(device):
    """How often rope-jit has run on this kind of device."""
    statistics = rope_jit.statistics()
    return statistics.host_calls if device == "cpu" else statistics.launches


def assert_same_scores(ours, theirs, farthest=0):
    """Compare q·k of two (q, k) pairs of [B, S, H, D], whatever order their channels are in.

    The libraries' fp32 angles are off by about 2^-23 of the position, which is allowed for.
    """

    def scores(q, k):
        q, k = q.double().cpu(), k.double().cpu()
        return torch.einsum("bshd,bthd->bhst", q, k.repeat_interleave(q.size(2) // k.size(2), 2))

    expected = scores(*theirs)
    tolerance = (1e-5 + farthest * 2.0**-22) * expected.abs().max().item()
    torch.testing.assert_close(scores(*ours), expected, rtol=0, atol=tolerance)


def randomise_norms(module):
    """Give the norms weights other than their initial ones, under which they look alike."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
    return module
