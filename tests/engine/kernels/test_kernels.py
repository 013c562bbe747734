"""Each kernel against plain PyTorch: on the GPU where there is one, or else in Triton's interpreter."""

import math
import os
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import rms_norm, silu

from megatron_ara.engine.kernels import norm, softmax, tiles
from megatron_ara.engine.kernels.linear import gated_mlp, linear
from megatron_ara.engine.kernels.rope import split_and_rotate
from megatron_ara.engine.kernels.scaling import GRADIENTS, VALUES, Site
from tests.engine.kernels.interpreter import DEVICE
from tests.engine.support import check_head

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # a wrong guess may overflow
SHAPES = [(1, 1), (17, 129), (65, 300)]
DTYPES = [torch.float32, torch.bfloat16]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_()


def values(codes):
    return codes.data.float() * codes.unit


def rounded(tensor, kind):
    """To the format, in the least power of 4 or 64 that holds the largest value."""
    base, tensor = 4 if kind == VALUES else 64, tensor.detach().float()
    unit = base ** (math.floor(math.log(tensor.abs().max() / torch.finfo(kind).max, base)) + 1)
    return (tensor / unit).to(kind).float() * unit


def assert_rounds_to(codes, exact, kind):
    """But for a rare value that lies so near a tie that the last bit of FP32 decides."""
    assert codes.data.dtype == kind and codes.data.is_contiguous()
    assert (values(codes) != rounded(exact, kind)).float().mean() < 2e-3
    torch.testing.assert_close(values(codes), exact.float(), rtol=0.13, atol=float(codes.unit) / 256)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_casts(shape, dtype):
    source = normal(*shape, dtype=dtype).detach()
    codes, gradient = tiles.cast(source, Site()), tiles.cast_gradient(source, Site())
    assert torch.equal(values(codes), rounded(source, VALUES))
    assert torch.equal(values(tiles.cast(source, Site(), transposed=True)), rounded(source, VALUES).T)
    assert torch.equal(values(tiles.transpose(codes)), rounded(source, VALUES).T)
    assert torch.equal(values(gradient.plain), rounded(source, GRADIENTS))
    assert torch.equal(values(gradient.transposed), rounded(source, GRADIENTS).T)


@given(st.floats(-10, 10), st.floats(-10, 10))
def test_a_cast_does_not_depend_on_the_tensor_before(before, now):
    source, site = torch.linspace(-1, 0.9, 48, device=DEVICE).view(3, 16), Site()
    tiles.cast(source * 10**before, site)
    assert torch.equal(values(tiles.cast(source * 10**now, site)), rounded(source * 10**now, VALUES))


def test_zeros_stay_zeros_and_an_overflow_is_not_hidden():
    source, site = torch.zeros(2, 16, device=DEVICE), Site()
    assert torch.equal(values(tiles.cast(source, site)), source)
    for fault in (math.inf, math.nan):
        source[1, 3] = fault
        assert not values(tiles.cast(source, site))[1, 3].isfinite()
    assert torch.equal(values(tiles.cast(torch.ones_like(source), site)), torch.ones_like(source))


@pytest.mark.parametrize("height, width", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_swiglu_both_ways(height, width, dtype):
    wide, upstream = normal(height, 2 * width, dtype=dtype), normal(height, width, dtype=dtype)
    exact = wide.float()
    activation = silu(exact[:, :width]) * exact[:, width:]
    (expected,) = torch.autograd.grad(activation, exact, upstream.float())
    codes = tiles.swiglu(wide, Site())
    gradient, again = tiles.swiglu_backward(wide, upstream, codes.unit, Site())
    assert_rounds_to(codes, activation, VALUES)
    assert_rounds_to(gradient.plain, expected, GRADIENTS)
    assert torch.equal(values(gradient.transposed), values(gradient.plain).T)
    assert torch.equal(values(again), values(codes).T)


@pytest.mark.parametrize("height, width", [(1, 2), (7, 129)])
@pytest.mark.parametrize("with_branch", [False, True])
@pytest.mark.parametrize("site", [None, Site()])
def test_sum_and_norm(monkeypatch, height, width, with_branch, site):
    monkeypatch.setattr(norm, "BACKWARD_PROGRAMS", 3)
    inputs = [normal(height, width), normal(width), normal(height, width)][: 2 + with_branch]
    stream, gain, branch = *inputs[:2], inputs[2] if with_branch else None
    total, normed, codes = norm.add_and_norm(stream, branch, gain, 0.01, site)
    plain_total = stream + branch if with_branch else stream
    plain = rms_norm(plain_total, [width], gain, 0.01)
    torch.testing.assert_close(total, plain_total)
    assert_rounds_to(codes, plain, VALUES) if site else torch.testing.assert_close(normed, plain)
    upstream = [normal(height, width), normal(height, width)]
    gradients = [torch.autograd.grad(outputs, inputs, upstream) for outputs in ([total, normed], [plain_total, plain])]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("tokens, groups, queries, size", [(1, 1, 1, 2), (5, 2, 3, 256), (3, 3, 7, 80)])
@pytest.mark.parametrize("rotated", [True, False])
def test_rope(tokens, groups, queries, size, rotated):
    fused, half = (
        normal(tokens, groups * (queries + 2) * size),
        30_000 * torch.rand(tokens, 1, size // 2, device=DEVICE),
    )
    parts = fused.view(tokens, groups, queries + 2, size).split([queries, 1, 1], dim=2)
    plain = [part.flatten(1, 2) for part in parts]
    for at in range(2 * rotated):
        turned = torch.complex(*plain[at].chunk(2, dim=-1)) * torch.exp(1j * half)
        plain[at] = torch.cat([turned.real, turned.imag], dim=-1)
    ours = split_and_rotate(fused, half.repeat(1, 1, 2)[:, None] if rotated else None, groups, size)
    torch.testing.assert_close(list(ours), plain)
    upstream = [torch.randn_like(part) for part in plain]
    torch.testing.assert_close(*(torch.autograd.grad(outputs, fused, upstream) for outputs in (ours, plain)))


@pytest.mark.parametrize("summed", [False, True])
def test_softmax(monkeypatch, summed):
    monkeypatch.setattr(softmax, "BLOCK", 32)
    check_head(monkeypatch, softmax.FusedSoftmax(), summed, DEVICE)


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.factors = rounded(hidden, VALUES), rounded(weight, VALUES)
        return ctx.factors[0] @ ctx.factors[1].T

    @staticmethod
    def backward(ctx, upstream):
        upstream = rounded(upstream, GRADIENTS)
        return upstream @ ctx.factors[1], upstream.T @ ctx.factors[0]


def rounded_mlp(hidden, up, down):
    gate, value = RoundedProduct.apply(hidden, up).chunk(2, dim=1)
    return RoundedProduct.apply(silu(gate) * value, down)


@pytest.mark.parametrize(
    "ours, plain, shapes",
    [(linear, RoundedProduct.apply, [(144, 48)]), (gated_mlp, rounded_mlp, [(288, 48), (48, 144)])],
)
def test_layers_match_fp32_products_of_rounded_factors(ours, plain, shapes):
    hidden, weights = normal(80, 48), [normal(*shape) for shape in shapes]
    for weight in weights:
        weight.main_grad = torch.ones_like(weight)
    output, expected = ours(hidden, None, *weights, defaultdict(Site)), plain(hidden, *weights)
    upstream = torch.randn_like(expected)
    found = [output, *torch.autograd.grad(output, hidden, upstream), *(weight.main_grad - 1 for weight in weights)]
    for one, other in zip(found, [expected, *torch.autograd.grad(expected, [hidden, *weights], upstream)], strict=True):
        assert (one - other).norm() < 2e-3 * other.norm()


def test_every_kernel_compiles_for_an_h100_within_its_registers(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "tests.engine.kernels.compile_for_h100"], env=environment, check=True)
