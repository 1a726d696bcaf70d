"""Inputs and comparisons that the tests share."""

import copy
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import prenorm

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def mask_of(lengths, length, side="right", device="cpu"):
    """A padding mask with these numbers of real tokens; `side` may also be "left" or "holes"."""
    mask = torch.arange(length) >= torch.tensor(lengths, dtype=torch.long)[:, None]
    if side == "left":
        mask = mask.flip(1)
    if side == "holes":
        mask = mask.gather(1, torch.rand(mask.shape).argsort(1))
    return mask.to(device)


def shaken(module):
    """The module in eval mode, with norms and biases moved off their initial ones and zeros."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return module.eval()


def variant():
    """An encoder that uses most of the optional parts."""
    block = prenorm.PostNormBlock.from_parts(
        attn=prenorm.MultiHeadSelfAttention(
            16,
            2,
            rotary=prenorm.Rotary(8),
            window=prenorm.Window(2, 3),
            post=prenorm.LayerScale(16, 1),
        ),
        norm1=torch.nn.RMSNorm(16),
        norm2=torch.nn.LayerNorm(16),
        ffn=prenorm.feed_forward(16, 24, activation=prenorm.Gated(torch.nn.GELU()), bias=False),
    )
    return prenorm.Encoder.from_blocks([block])


def as_list(maps):
    return [m for m in (maps if isinstance(maps, list) else [maps]) if m is not None]


def with_gradients(function, inputs, module=None):
    """The outputs, and the gradients of a fixed loss on them in the inputs and the weights."""
    inputs = [None if x is None else x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    loss = sum((o * torch.arange(o.numel()).view(o.shape).sin().to(o)).sum() for o in outputs)
    leaves = [x for x in inputs if x is not None] + list(
        module.parameters() if module is not None else []
    )
    return [*outputs, *torch.autograd.grad(loss, leaves)]


def results(module, x, mask=None, **options):
    """The output, the maps, and the gradients of a fixed loss on both, as one list."""

    def call(x):
        out, maps = module(x, mask, **options)
        return [out, *as_list(maps)]

    return with_gradients(call, [x], module)


def exact_results(module, x, mask=None, **options):
    with prenorm.reference():
        return results(copy.deepcopy(module).double(), x.double(), mask, **options)


def assert_all_close(actual, expected, tolerance=2e-5):
    """Each pair agrees to `tolerance` of the expected tensor's scale."""
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        scale = max(1.0, float(want.detach().abs().max())) if want.numel() else 1.0
        torch.testing.assert_close(got.to(want), want, rtol=0, atol=tolerance * scale)


def assert_matches_reference(module, x, mask=None, **options):
    """Outputs, maps and gradients equal the float64 formulas', and so does inference."""
    expected = exact_results(module, x, mask, **options)
    assert_all_close(results(module, x, mask, **options), expected)
    with torch.no_grad():
        out, maps = module(x, mask, **options)
    outputs = [out, *as_list(maps)]
    assert_all_close(outputs, expected[: len(outputs)])


@contextmanager
def operators():
    """Yields a set that, after the block, holds the names of the operators that ran in it."""
    names = set()
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        yield names
    names.update(event.name for event in trace.events())


def python(*arguments, **variables):
    """Run a new interpreter with these environment variables. It must succeed."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1],
        env=variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
