"""The formulas of RoPE in fp64 PyTorch, the bound on results, and other checks of a call."""

import itertools
import math

import torch

import rope_jit

TABLE_SLACK = 2.0**-21
SINE_OR_NORM_SLACK = 2.0**-19


def ladder(pairs, theta=1e4, device=None):
    return theta ** (-torch.arange(pairs, dtype=torch.float64, device=device) / pairs)


def llama31_ladder(pairs, theta=5e5, factor=8, low=1, high=4, context=8192, device=None):
    """Short waves keep their frequency, long ones are slowed, and those between are blended."""
    frequencies = []
    for frequency in ladder(pairs, theta).tolist():
        wavelength = 2 * math.pi / frequency
        if wavelength > context / low:
            frequency /= factor
        elif wavelength > context / high:
            kept = (context / wavelength - low) / (high - low)
            frequency *= kept + (1 - kept) / factor
        frequencies.append(frequency)
    return torch.tensor(frequencies, dtype=torch.float64, device=device)


def angle_table(rows, pairs, device=None):
    """[rows, pairs] in fp64, with a ladder flat enough that every pair turns visibly."""
    return torch.arange(rows, device=device)[:, None] * ladder(pairs, 50.0, device)


def polar(angles):
    return torch.polar(torch.ones_like(angles), angles)


def per_channel(table, interleaved):
    return table.repeat_interleave(2, -1) if interleaved else torch.cat([table, table], -1)


def rotate_channels(x, cos, sin, interleaved=False, start=0):
    """x cos + turned(x) sin, with tables that hold a value per channel and broadcast to x."""
    end = start + cos.shape[-1]
    window = x[..., start:end]
    if interleaved:
        turned = torch.stack([-window[..., 1::2], window[..., ::2]], -1).flatten(-2)
    else:
        first, second = window.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    rotated = window * cos.double() + turned * sin.double()
    return torch.cat([x[..., :start], rotated, x[..., end:]], -1)


def rotate_pairs(x, cos, sin, interleaved=False, start=0):
    """x is [..., tokens, heads, head_dim], and the tables [..., tokens, pairs]."""
    cos, sin = (per_channel(table, interleaved).unsqueeze(-2) for table in (cos, sin))
    return rotate_channels(x, cos, sin, interleaved, start)


def rotate(x, angles, interleaved=False, start=0):
    return rotate_pairs(x, angles.double().cos(), angles.double().sin(), interleaved, start)


def rotate_by_matrices(x, matrices, interleaved=True):
    if not interleaved:
        pairs = torch.stack(x.chunk(2, -1), -1)[..., None]
        return (matrices.double() @ pairs)[..., 0].mT.flatten(-2)
    return (matrices.double() @ x.unflatten(-1, (-1, 2, 1))).flatten(-3)


def pick(table, coordinates, axis_of_pair):
    """Gathers [..., pairs] from a table [rows, pairs] by coordinates [axes, ...]."""
    columns = [table[coordinates[axis], pair] for pair, axis in enumerate(axis_of_pair)]
    return torch.stack(columns, -1)


def sections(split):
    return [axis for axis, pairs in enumerate(split) for _ in range(pairs)]


def grid_angles(table, grids, tokens, origin=(0, 0, 0), split=None):
    """[batch, tokens, pairs]: Wan's angles, which are zero beyond a sample's grid."""
    pairs = table.shape[1]
    split = split or (pairs - 2 * (pairs // 3), pairs // 3, pairs // 3)
    angles = table.new_zeros(len(grids), tokens, pairs)
    for sample, grid in enumerate(grids):
        points = torch.tensor(list(itertools.product(*map(range, grid)))) + torch.tensor(origin)
        angles[sample, : len(points)] = pick(table, points.T.to(table.device), sections(split))
    return angles


def rms_norm(x, weight=1.0, dims=(-1,), eps=1e-6):
    return x * (x.square().mean(dims, keepdim=True) + eps).rsqrt() * weight


def hadamard(x):
    """By Sylvester's matrix, whose entry (i, j) is -1 where i and j share an odd number of bits."""
    size = x.shape[-1]
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return x @ torch.tensor(signs, dtype=x.dtype, device=x.device) / math.sqrt(size)


def assert_within_bound(actual, expected, slack=TABLE_SLACK):
    """Half a unit in the last place, plus slack times a bound on |x0| + |x1| in that head."""
    assert actual.shape == expected.shape
    expected = expected.detach().double()
    kind = torch.finfo(actual.dtype)
    half_ulp = expected.abs().clamp(min=kind.tiny).log2().floor().exp2() * kind.eps / 2
    bound = half_ulp + slack * 2 * expected.abs().amax(-1, keepdim=True)
    excess = ((actual.detach().double() - expected).abs() / bound).max().item()
    assert excess <= 1, f"the error is {excess:.3g} times the bound"


def engine_calls():
    counts = rope_jit.statistics()
    return counts.launches + counts.host_calls
