"""Random code between a norm and its rotation gives the same result, patched or not."""

import random
import textwrap

import pytest
import torch

import rope_jit
from rope_jit._patch.run import repeats
from support.small_models import imported, seeds

# Each takes and leaves `q` as [B, S, H, D], with `other` a second stream's norm, or uses it.
STEPS = [
    "q = q.transpose(1, 2).transpose(2, 1)",
    "q = q.transpose(-2, -3).contiguous().permute(0, 2, 1, 3)",
    "q = q.transpose(2, 3).transpose(2, 3)",
    "q = q.flatten(2).unflatten(-1, (-1, q.size(-1)))",
    "q = q.flatten(0, 1).unflatten(0, (q.shape[0], -1))",
    "q = q.reshape(q.size(0), -1, 1, q.size(-1))",
    "q = q.reshape(*q.shape[:2], -1, 4)",
    "q = q.reshape(*q.shape[:2], 1, -1)",
    "q = q.permute(0, 2, 1, 3).reshape(q.shape)",
    "q = q.transpose(1, 2)",
    "q = q.unsqueeze(0).squeeze(0)",
    "q = q[:, 1:] if q.size(1) > 2 else q",
    "q = q[:, ::2]",
    "q = q[:1]",
    "q = q[:, :, :1]",
    "q = q[0][None]",
    "q = q[..., :4]",
    "q = q[..., -4:]",
    "q = q.chunk(2, 1)[0]",
    "q = q.split(4, dim=-1)[-1]",
    "q = q.double().float()",
    "q = q.to(x).type_as(q)",
    "q = q * 2",
    "q = torch.cat([q, q], 1)",
    "q = torch.cat([q, other], 1) if q.shape == other.shape else q",
    "q = torch.cat((other, q), dim=2) if q.shape == other.shape else q",
    "q = torch.cat([other, q], 0) if q.shape == other.shape else q",
    "q = torch.cat([other, q], -1) if q.shape == other.shape else q",
    "q, other = other, q",
    "q = self.same(q)",
    "q = (lambda: q)()",
    "kept.append(q)",
    "kept.append(q[..., 2:].sum())",
    "kept += [each for each in (q, other)]",
    "kept.append(dict(locals())['q'] + 0)",
    "alias = q[:, :1]; q = q.clone(); alias = alias + 1; kept.append(alias)",
]
ROTATIONS = [
    "q = turn(q, *tables(q))",
    "cos, sin = tables(q); q = turn(q.transpose(1, 2), cos.transpose(0, 1), sin.transpose(0, 1))",
    "part = q[..., :2]; q = torch.cat([turn(part, *tables(part)), q[..., 2:]], -1)",
    "rest, part = q.chunk(2, -1); q = torch.cat((rest, turn(part, *tables(part))), dim=-1)",
    "part = q[:, 1:]; q = torch.cat([q[:, :1], turn(part, *tables(part))], 1)",
    "cos, sin = tables(q); kept.append(turn(q, sin, cos)); q = turn(q, cos, sin)",
    "cos, sin = tables(q); q, k = turn(q, cos, sin), turn(q[:, :, :1], cos, sin); kept.append(k)",
    "cos, sin = tables(q); q = turn(q, cos, sin); q = self.two(q)",
    "cos, sin = tables(q[:, 1:]); q[:, 1:] = turn(q[:, 1:], cos, sin)",
    "cos, sin = tables(q[:, :1]); q = torch.cat([turn(q[:, :1], cos, sin), q[:, 1:]], 1)",
    "a, b = q.chunk(2, -1); q = torch.cat([turn(a, *tables(a)), turn(b, *tables(b)[::-1])], -1)",
    "a, b = q.chunk(2, -1); q = torch.cat([turn(b, *tables(a)), turn(a, *tables(b)[::-1])], -1)",
    "a, b = q[..., :2], q[..., 2:4]; c, d = tables(a); "
    "q = torch.cat([turn(a, c, d), turn(b, d, c), q[..., 4:]], -1)",
]
PROGRAM = """
import torch

def tables(x):
    torch.manual_seed(0)
    return torch.randn(2, x.size(1), 1, x.size(3)).unbind()

def turn(x, cos, sin):
    front, back = x.chunk(2, -1)
    return x * cos + torch.cat([-back, front], -1) * sin

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = torch.nn.{norm}({width}, 0.1), torch.nn.{norm}({width}, {eps})

    def same(self, x):
        return x

    def forward(self, x, y):
        kept = []
        q = self.one(x.view(2, 5, -1, {width})).view(2, 5, 3, 8)
        other = self.two(y.view(2, 5, -1, {width})).view(2, 5, 3, 8)
{body}
        return q, *kept
"""


def random_layer(seed, folder):
    choose = random.Random(seed)
    lines = [*choose.choices(STEPS, k=choose.randint(0, 3)), choose.choice(ROTATIONS)]
    body = textwrap.indent("\n".join(lines), " " * 8)
    choices = {"width": (8, 24), "norm": ("RMSNorm", "LayerNorm"), "eps": (0.1, 0.2)}
    text = PROGRAM.format(body=body, **{k: choose.choice(v) for k, v in choices.items()})
    layer = imported(folder / f"layer{seed}.py", text).Layer()
    for weight in layer.parameters():
        weight.data.uniform_(0.5, 1.5)
    return layer, body


def results(layer, inputs):
    outputs = layer(*inputs)
    loss = sum((each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in outputs)
    sources = [*inputs, *layer.parameters()]
    return outputs, torch.autograd.grad(loss, sources, materialize_grads=True)


def test_random_programs_keep_their_results(tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "RUNS_BEFORE_PREPARING", 1)
    fused = 0
    for seed in seeds(60):
        layer, body = random_layer(seed, tmp_path)
        inputs = [torch.randn(2, 5, 24, requires_grad=True) for _ in range(2)]
        try:
            expected = results(layer, inputs)
        except RuntimeError:  # The steps do not fit each other.
            continue
        report = rope_jit.patch(layer)
        try:
            for _ in range(2):
                torch.testing.assert_close(results(layer, inputs), expected, rtol=1e-3, atol=1e-4)
            for _ in range(3):
                with torch.no_grad():
                    outputs = layer(*[each.clone() for each in inputs])
                torch.testing.assert_close(outputs, expected[0], rtol=1e-3, atol=1e-4)
        except Exception as error:
            pytest.fail(f"seed {seed}:\n{body}\n{error!r}")
        assert "could not be read" not in repr(report)
        fused += "fused" in repr(report)
    assert fused > len(seeds(60)) / 4
