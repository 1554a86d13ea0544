"""Attention layers that are written the way model makers write theirs.

Each has its rotary function in another kind of place, and with another kind of table.
"""

import types

import torch
from torch import nn
from torch.nn import functional

HEADS, HEAD_DIM = 2, 12
WIDTH = HEADS * HEAD_DIM


def results(module, inputs):
    output = module(*inputs)
    weights = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)
    parameters = list(module.parameters())
    return output, torch.autograd.grad(output, parameters, weights, materialize_grads=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


class ScaleNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        wide = x.float()
        return (wide / (wide.square().mean(-1, keepdim=True) + 1e-5).sqrt()).to(x.dtype) * self.gain


def attend(q, k, v):
    """For [B, S, H, D]. Like an extension, it takes nothing but tensors."""
    assert type(q) is type(k) is torch.Tensor
    q, k, v = (x.to(v.dtype).transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def grid_factors(table, frames, height, width, first_frame):
    third = table.size(1) // 3
    parts = table.split([table.size(1) - 2 * third, third, third], 1)
    axes = [torch.arange(n, device=table.device) for n in (frames, height, width)]
    t, h, w = torch.cartesian_prod(*axes).T
    return torch.cat([parts[0][t + first_frame], parts[1][h], parts[2][w]], 1)


def turn_tokens(x, factors):
    """Tokens beyond the factors are padding."""
    count = min(len(factors), len(x))
    pairs = torch.view_as_complex(x[:count].double().unflatten(-1, (-1, 2)))
    return torch.cat([torch.view_as_real(pairs * factors[:count, None]).flatten(-2), x[count:]])


@torch.autocast("cuda", enabled=False)
def turn_video(x, grids, table, first_frame=0):
    samples = []
    for index, grid in enumerate(grids.tolist()):
        samples.append(turn_tokens(x[index], grid_factors(table, *grid, first_frame)))
    return torch.stack(samples).float()


class VideoAttention(nn.Module):
    """Wan: a norm across heads in a local function, and a grid for each sample."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.first, self.second = ScaleNorm(WIDTH), ScaleNorm(WIDTH)

    def forward(self, x, grids, table):
        shape = *x.shape[:2], HEADS, HEAD_DIM

        def prepare():
            q, k, v = self.project(x).chunk(3, -1)
            return self.first(q).view(shape), self.second(k).view(shape), v.view(shape)

        q, k, v = prepare()
        return attend(q=turn_video(q, grids, table), k=turn_video(k, grids, table), v=v)


class CausalAttention(VideoAttention):
    """Self-Forcing: each chunk starts at a later frame."""

    def forward(self, x, grids, table, start):
        q, k, v = self.project(x).chunk(3, -1)
        q = self.first(q).unflatten(2, (HEADS, -1))
        k = self.second(k).unflatten(2, (HEADS, -1))
        turned_q = turn_video(q, grids, table, first_frame=start).type_as(v)
        turned_k = turn_video(k, grids, table, first_frame=start).type_as(v)
        return attend(turned_q, turned_k, v.unflatten(2, (HEADS, -1)))


GROUP = {"rank": 0}


def rank():
    return GROUP["rank"]


def turn_shard(x, grids, table):
    samples, start = [], rank() * x.size(1)
    for index, grid in enumerate(grids.tolist()):
        samples.append(turn_tokens(x[index], grid_factors(table, *grid, 0)[start:]))
    return torch.stack(samples).float()


def sharded_forward(self, x, grids, table):
    q, k, v = self.project(x).chunk(3, -1)
    q, k = self.first(q).view(2, -1, HEADS, HEAD_DIM), self.second(k).view(2, -1, HEADS, HEAD_DIM)
    q = turn_shard(q, grids, table)
    k = turn_shard(k, grids, table)
    return attend(q, k, v.view(q.shape))


def sequence_parallel():
    """Wan on many GPUs: a forward that is bound to the instance."""
    module = VideoAttention()
    module.forward = types.MethodType(sharded_forward, module)
    return module


def multiply(x, matrices):
    columns = x.float().unflatten(-1, (-1, 1, 2))
    return (matrices * columns).sum(-1).flatten(-2).to(x.dtype)


def multiply_both(q, k, matrices):
    return multiply(q, matrices), multiply(k, matrices)


def attend_with_positions(q, k, v, matrices):
    q, k = multiply_both(q, k, matrices)
    return functional.scaled_dot_product_attention(q, k, v)


class PairOfNorms(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.second = norm(HEAD_DIM), norm(HEAD_DIM)

    def forward(self, q, k, v):
        return self.first(q).to(v), self.second(k).to(v)


class JointAttention(nn.Module):
    """BFL's Flux: the norms in a module of their own, two streams, and a helper further down."""

    def __init__(self, norm=ScaleNorm):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.text_norms, self.image_norms = PairOfNorms(norm), PairOfNorms(norm)

    def split(self, x):
        return self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, text, image, matrices):
        text_q, text_k, text_v = self.split(text)
        image_q, image_k, image_v = self.split(image)
        text_q, text_k = self.text_norms(text_q, text_k, text_v)
        image_q, image_k = self.image_norms(image_q, image_k, image_v)
        q, k = torch.cat((text_q, image_q), dim=2), torch.cat((text_k, image_k), dim=2)
        del text_q, image_q
        return attend_with_positions(q, k, torch.cat((text_v, image_v), 2), matrices=matrices)


POLLS = []


class PollingNorm(nn.RMSNorm):
    """ComfyUI: each layer first looks whether the user has cancelled."""

    def reset_parameters(self):
        nn.init.uniform_(self.weight, 0.5, 1.5)

    def forward(self, *arguments, **keywords):
        POLLS.append(None)
        return super().forward(*arguments, **keywords)


class Turner(nn.Module):
    def forward(self, x, cos, sin):
        front, back = x.chunk(2, -1)
        return x * cos + torch.cat([-back, front], -1) * sin


class TextAttention(nn.Module):
    """A base for the other places where a rotation can live."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.first, self.second = ScaleNorm(HEAD_DIM), ScaleNorm(HEAD_DIM)

    def split(self, x):
        return self.project(x).unflatten(-1, (3, HEADS, -1)).unbind(2)

    def forward(self, x, cos, sin):
        q, k, v = self.split(x)
        return attend(self.turn(self.first(q), cos, sin), self.turn(self.second(k), cos, sin), v)

    @staticmethod
    def turn(x, cos, sin):
        front, back = x.chunk(2, -1)
        return x * cos + torch.cat([-back, front], -1) * sin


class InBaseClass(TextAttention):
    def forward(self, *arguments):
        return 2 * super().forward(*arguments)


class InChild(TextAttention):
    def __init__(self):
        super().__init__()
        self.turner = Turner()

    def forward(self, x, cos, sin):
        q, k, v = self.split(x)
        q, k = self.first(q), self.second(k)
        return attend(self.turner(q, cos, sin), self.turner(k, cos, sin), v)


class InLocalFunction(TextAttention):
    def forward(self, x, cos, sin):
        def turn(x):
            return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin

        q, k, v = self.split(x)
        return attend(turn(self.first(q)), turn(self.second(k)), v)


def swap(x):
    return torch.cat([-x[..., x.size(-1) // 2 :], x[..., : x.size(-1) // 2]], -1)


def turn(x, cos, sin):
    return x * cos + swap(x) * sin


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


class Normed(nn.Module):
    """Another layer gets the norm's input before the rotation."""

    def __init__(self, norm):
        super().__init__()
        self.norm, self.value = norm, nn.Identity()

    def forward(self, x, cos, sin):
        q, v = self.norm(x), self.value(x)
        return turn(q, cos, sin) + v


class Decodes(nn.Module):
    position, cache = 0, None

    def rotate(self, x, cos, sin):
        end = self.position + x.size(1)
        return turn(x, cos[self.position : end], sin[self.position : end])

    def forward(self, x, cos, sin):
        k = self.rotate(x, cos, sin)
        self.cache = (k if self.cache is None else torch.cat([self.cache[0], k], 1),)
        self.position += x.size(1)
        return k


def heads(tokens=7, count=HEADS):
    return torch.randn(2, tokens, count, HEAD_DIM), *torch.randn(2, tokens, 1, HEAD_DIM)


class Inline(TextAttention):
    def forward(self, x, cos, sin):
        q, k, v = self.split(x)
        q, k = self.first(q), self.second(k)
        q = q * cos + swap(q) * sin
        k = k * cos + swap(k) * sin
        return attend(q, k, v)


class PartialWindow(TextAttention):
    def forward(self, x, cos, sin):
        q, k, v = self.split(x)
        q = self.first(q)
        q = torch.cat([self.turn(q[..., :8], cos[..., :8], sin[..., :8]), q[..., 8:]], -1)
        return attend(q, k, v)


class TextLeftOut(TextAttention):
    def forward(self, x, cos, sin):
        q, k, v = self.split(x)
        q = self.first(q)
        return attend(torch.cat([q[:, :2], self.turn(q[:, 2:], cos[2:], sin[2:])], 1), k, v)


def video_inputs(tokens=14):
    angles = torch.rand(16, HEAD_DIM // 2, dtype=torch.float64) * 6
    table = torch.polar(torch.ones_like(angles), angles)
    return torch.randn(2, tokens, WIDTH), torch.tensor([[2, 2, 3], [3, 2, 2]]), table


def joint_inputs():
    matrices = torch.randn(2, 1, 8, HEAD_DIM // 2, 2, 2)
    return torch.randn(2, 3, WIDTH), torch.randn(2, 5, WIDTH), matrices


def text_inputs(heads=1):
    return torch.randn(2, 7, WIDTH), *torch.randn(2, 7, heads, HEAD_DIM)


# How to build each, its inputs, and the launches of one forward.
STAND_INS = {
    "wan": (VideoAttention, video_inputs, 1),
    "self-forcing": (CausalAttention, lambda: (*video_inputs(), 5), 1),
    "sequence-parallel": (sequence_parallel, lambda: video_inputs(7), 1),
    "flux": (JointAttention, joint_inputs, 1),
    "comfy": (lambda: JointAttention(PollingNorm), joint_inputs, 1),
    "method": (TextAttention, text_inputs, 1),
    "table-per-head": (TextAttention, lambda: text_inputs(HEADS), 1),
    "base-class": (InBaseClass, text_inputs, 1),
    "child": (InChild, text_inputs, 1),
    "local-function": (InLocalFunction, text_inputs, 1),
    "inline": (Inline, text_inputs, 1),
    "partial-window": (PartialWindow, text_inputs, 1),
    "text-left-out": (TextLeftOut, text_inputs, 1),
}
