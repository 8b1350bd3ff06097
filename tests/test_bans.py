"""Bans, temperatures and tiny KLs on every path of `kl_from_logits`, and what they cost a GPU.

Oracles: scipy's log_softmax in float64, with the textbook's gradients, and the readable formula.
"""

import itertools
import math
from functools import partial

import numpy as np
import pytest
from conftest import Library
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import approxkl as akl
from approxkl._arrays import namespace
from approxkl._kernels import for_numpy
from approxkl.logits import sum_of_k3

torch = pytest.importorskip("torch")

from operations import Operations  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from approxkl._kernels import torch_logits  # noqa: E402

INF, LEAST = math.inf, float(np.finfo(np.float32).min)
BANS = [None, -INF, LEAST, -1e9, -1e4]
TEMPERATURES = [1, 0.7, 0.02, 30]


def banned_rows(dtype):
    """Return rows with each ban on either side: of one unlikely token, or of all but the top 5."""
    rng, rows = np.random.default_rng(0), []
    settings = itertools.product(BANS, BANS, [5, 199], [0, -40.3, 300], [3e-3, 1])
    for ban, ref_ban, kept, offset, spread in settings:
        logits = rng.normal(0, 2, 200)
        row = [logits, logits + offset + rng.normal(0, spread, 200)]
        for side, value in zip(row, (ban, ref_ban), strict=True):
            if value is not None:
                side[np.argsort(-side)[kept:]] = value
        rows.append(row)
    return list(np.array(rows, dtype).swapaxes(0, 1))


def by_textbook(logits, ref_logits, temperature):
    """Return the KL, and its gradient in each side. One past float32's range is inf, with none."""
    log_q, log_p = (log_softmax(s.astype(float) / temperature, -1) for s in (logits, ref_logits))
    with np.errstate(all="ignore"):
        q, p, k1 = np.exp(log_q), np.exp(log_p), np.where(log_q > -INF, log_q - log_p, 0)
        kl = np.where((k1 == INF).any(-1), INF, (q * k1).sum(-1))
        kl[kl > np.finfo(logits.dtype).max] = INF
        slopes = q * (k1 - kl[:, None]), p - q
    return kl, *(np.where(kl[:, None] < INF, slope / temperature, 0) for slope in slopes)


def in_torch(function, *sides):
    sides = [Library("torch").array(side).requires_grad_() for side in sides]
    kl = function(*sides)
    return [one.detach().cpu().numpy() for one in (kl, *torch.autograd.grad(kl.sum(), sides))]


def in_jax(function, *sides):
    jax = Library("jax").module
    kl, back = jax.vjp(function, *map(jax.numpy.asarray, sides))
    return [np.asarray(one) for one in (kl, *back(jax.numpy.ones_like(kl)))]


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


PATHS = {
    "numpy": lambda function, *sides: [function(*sides)],
    "numpy without AVX-512": lambda function, *sides: [function(*sides)],
    "torch": in_torch,
    "torch on a device": in_torch,
    "torch.compile": lambda function, *sides: in_torch(compiled(function), *sides),
    "jax": in_jax,
}


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    monkeypatch.setattr(for_numpy, "HAS_FAST_EXPM1", "AVX-512" not in request.param)
    monkeypatch.setattr(torch_logits, "_DEVICE_BLOCK", 2000)
    if "device" in request.param:
        monkeypatch.setattr(torch_logits, "_is_on_host", lambda _: False)
    return PATHS[request.param]


def assert_like_textbook(found, sides, temperature):
    (kl, *slopes), (exact, *exact_slopes) = found, by_textbook(*sides, temperature)
    error, eps = {4: 1e-4, 8: 1e-6}[kl.itemsize], np.finfo(kl.dtype).eps
    assert kl.dtype == sides[0].dtype and (kl >= 0).all()
    assert_allclose(kl, exact, rtol=error, atol=1e-12)  # the oracle's own rounding
    for slope, expected, most in zip(slopes, exact_slopes, (INF, 1), strict=False):
        # A slope is a difference of numbers as large as the KL; in p, of numbers up to 1.
        rounding = (10 * eps * np.where(exact < INF, exact, 0).clip(0, most) + 1e-11) / temperature
        miss, size = np.linalg.norm([slope - expected, expected], axis=-1)
        fits = np.abs(expected).max(-1) <= np.finfo(kl.dtype).max
        assert np.flatnonzero(fits & ~(miss <= error * size + rounding)).tolist() == []
    if slopes:
        assert not slopes[0][sides[0] <= -1e9].any()


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_ban_at_every_temperature(path, dtype, temperature):
    sides = banned_rows(dtype)
    found = path(lambda a, b: akl.kl_from_logits(a, b, temperature=temperature), *sides)
    assert_like_textbook(found, sides, temperature)


def test_every_ban_in_generated_code():
    from torch._inductor import config

    config.cpp.vec_isa_ok = True
    sides, function = banned_rows(np.float32), partial(akl.kl_from_logits, temperature=0.7)
    assert_like_textbook(in_torch(compiled(function, "inductor"), *sides), sides, 0.7)


@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_the_readable_formula_too(temperature):
    sides = banned_rows(np.float64)
    found = in_torch(partial(sum_of_k3, temperature=temperature), *sides)
    assert_like_textbook(found, sides, temperature)
    sides = banned_rows(np.float32)
    kl = sum_of_k3(*sides, temperature)
    assert_allclose(kl, by_textbook(*sides, temperature)[0], rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("temperature", [1, 0.7])
@pytest.mark.parametrize("vocabulary", [3, 5000])
def test_a_tiny_kl_keeps_three_digits_in_float32(path, vocabulary, temperature):
    """From logits or from log-probs. Dividing the logits first would lose them."""
    rng = np.random.default_rng(0)
    logits = rng.normal(10, 3, (60, vocabulary))
    logits[::2] = log_softmax(logits[::2], -1)
    noise = np.geomspace(3e-6, 1e-2, 60)[:, None] * rng.normal(size=logits.shape)
    sides = [side.astype(np.float32) for side in (logits, logits + noise)]
    exact = sum_of_k3(*(side.astype(float) for side in sides), temperature)
    kl, *_ = path(lambda a, b: akl.kl_from_logits(a, b, temperature=temperature), *sides)
    assert np.sort(exact)[3] < 1e-10
    assert_allclose(kl, exact, rtol=1e-3, atol=1e-17)


def test_a_nan_stays_in_its_own_row_and_masked_rows_are_zero(path):
    logits = np.array([[0, 1], [np.nan, 0], [0, 0], [INF, 0], [np.nan, 0], [-INF, -INF]])
    ref = np.array([[0, 0], [0, 0], [0, np.nan], [0, 0], [0, INF], [0, 0.0]])
    mask = np.arange(6) < 4
    for values in path(lambda a, b: akl.kl_from_logits(a, b, mask=mask), logits, ref):
        assert np.isfinite(values[0]).all() and np.isnan(values[1:4]).all()
        assert not values[4:].any()


def test_a_ban_that_overflows_at_its_temperature_still_counts(path):
    """q gives the banned token 2e-38, so that its term is about 9."""
    sides = [np.array([side], np.float32) for side in ([0, -8.67], [0, -4e37])]
    kl, *_ = path(lambda a, b: akl.kl_from_logits(a, b, temperature=0.1), *sides)
    assert_allclose(kl, by_textbook(*sides, 0.1)[0], rtol=1e-4)


def test_an_infinite_kl_passes_no_nan_back(path):
    def squares(logits, ref_logits):
        kl = akl.kl_from_logits(logits, ref_logits)
        return namespace(kl).where(kl < INF, kl**2, 0.0)

    _, *slopes = path(squares, np.array([[0.0, 1]] * 2), np.array([[0, -INF], [0, 0]]))
    assert all(slope[1].all() and not slope[0].any() for slope in slopes)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.int64])
def test_torch_types_that_have_few_operations(dtype):
    logits, ref = torch.tensor([[2, 0], [0, 0]]).to(dtype)
    assert akl.kl_from_logits(logits, ref).item() == pytest.approx(0.327813, rel=1e-5)


@pytest.mark.parametrize("temperature", [0, -1, 1e-20, INF, math.nan, True, "1", None, [1, 2]])
def test_a_bad_temperature_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature must be a finite number above"):
        akl.kl_from_logits([0, 1], [0, 0], temperature=temperature)


def test_a_temperature_whose_gradient_would_be_lost_is_refused(autograd):
    with pytest.raises(ValueError, match="divide the logits yourself"):
        akl.kl_from_logits([0, 1], [0, 0], temperature=autograd.array(0.7))


def test_second_derivatives_at_a_temperature():
    sides = [side[[0, 12, 72, 180, 216], :6] for side in banned_rows(np.float64)]
    sides = [np.hstack([side, np.ones((5, 1))]) for side in sides]
    ours = partial(akl.kl_from_logits, temperature=0.7)
    jax = Library("jax").module
    twice_in_reverse = jax.jit(jax.jacrev(jax.grad(ours, (0, 1)), (0, 1)))
    for row in zip(*map(torch.tensor, sides), strict=True):
        expected = torch.func.hessian(lambda a, b: sum_of_k3(a / 0.7, b / 0.7), (0, 1))(*row)
        assert_close(torch.autograd.functional.hessian(ours, row), expected)
        traced = compiled(ours, "eager")
        assert_close(torch.autograd.functional.hessian(traced, row), expected)
        found = twice_in_reverse(*(side.numpy() for side in row))
        assert_allclose(np.array(found), np.array(expected), atol=1e-10, equal_nan=False)


def test_a_compiled_call_whose_shape_and_temperature_change():
    function = compiled(akl.kl_from_logits)
    for rows, temperature in [(3, 1.0), (5, 0.7), (7, 0.5)]:
        sides = [side[:rows, : 10 * rows] for side in banned_rows(np.float64)]
        found = in_torch(partial(function, temperature=temperature), *sides)
        assert_like_textbook(found, sides, temperature)


def test_transforms_within_compiled_code_and_export():
    logits, ref = (torch.tensor(side[12:16]) for side in banned_rows(np.float64))
    kl, slope, _ = map(torch.tensor, by_textbook(logits.numpy(), ref.numpy(), 1))
    assert_close(compiled(torch.vmap(torch.func.grad(akl.kl_from_logits)))(logits, ref), slope)

    class Loss(torch.nn.Module):
        def forward(self, logits, ref):
            return akl.kl_from_logits(logits, ref)

    exported = torch.export.export(Loss(), (logits, ref), strict=True).module()
    assert_close(value := exported(logits.requires_grad_(), ref), kl)
    assert_close(torch.autograd.grad(value.sum(), logits)[0], slope)


def operations_of(logits, ref_logits, **options):
    logits = logits.detach().requires_grad_()
    with Operations() as seen:
        torch.autograd.grad(akl.kl_from_logits(logits, ref_logits, **options).sum(), logits)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_training_batch_takes_about_one_launch_for_a_row_and_no_copy(dtype):
    """Meta tensors have no values, so this is the count for any logits on a GPU."""
    logits = torch.empty(8, 4096, 151_936, dtype=dtype, device="meta")
    seen = operations_of(logits, logits, temperature=0.7, mask=logits[..., 0] > 0)
    assert 8 * 4096 / 2 < seen.launches < 8 * 4096
    assert [size for size in seen.sizes if size > 100e6] == [logits.nbytes]  # the gradient


@pytest.mark.parametrize(("is_on_host", "most"), [(False, 1), (True, 1.2)])
def test_a_ban_or_a_tiny_kl_takes_no_more_launches(monkeypatch, is_on_host, most):
    monkeypatch.setattr(torch_logits, "_DEVICE_BLOCK", 2000)
    monkeypatch.setattr(torch_logits, "_is_on_host", lambda _: is_on_host)
    logits, noise = torch.randn(2, 64, 1000, generator=torch.Generator().manual_seed(0))
    ref, is_banned = logits + 0.3 * noise, noise > 0
    pairs = [(logits, logits + 1e-6 * noise), (logits, logits + 100), (logits, logits)]
    for ban in (-INF, -1e9):
        pairs += [
            (logits.masked_fill(is_banned, ban), ref),
            (logits, ref.masked_fill(is_banned, ban)),
        ]
    plain = operations_of(logits, ref).launches
    assert all(plain <= operations_of(*pair).launches <= most * plain for pair in pairs)
    if not is_on_host:  # a meta tensor's result is not read
        assert operations_of(logits.to("meta"), ref.to("meta")).launches == pytest.approx(
            plain, abs=1
        )
