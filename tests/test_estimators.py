"""The per-draw estimators. Oracles: mpmath, and the table of edges."""

import functools
import math
import multiprocessing
import os

import ml_dtypes
import mpmath
import numpy as np
import pytest
from compiling import compiled_together
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal

import approxkl as akl
from approxkl._core import threads
from approxkl._kernels import for_numpy

INF, NAN = math.inf, math.nan
HALF = functools.partial(akl.control_variate, coefficient=0.5)
ALL = [akl.k1, akl.k2, akl.k3, HALF]
PROMISED = {np.float32: 2e-6, np.float64: 1e-13}


@functools.cache
def true_k3(dtype):
    values = log_ratios(dtype)
    with mpmath.workdps(350):
        return np.array([float(mpmath.expm1(d) - d) for d in map(mpmath.mpf, values.tolist())])


def log_ratios(dtype):
    info = np.finfo(dtype)
    sizes = [
        np.geomspace(2 * math.sqrt(info.tiny), math.log(info.max) - 0.01, 1500),
        np.linspace(0.01, 1.2, 1500),
    ]
    switches = np.array([1 / 64, 1 / 8, 1 / 4, 1], dtype)
    sizes = np.concatenate([*sizes, switches, np.nextafter(switches, dtype(0))]).astype(dtype)
    return np.concatenate([sizes, -sizes, np.array([-1e30], dtype)])


@pytest.mark.parametrize("dtype", PROMISED)
def test_k3_keeps_its_digits(library, dtype):
    d = log_ratios(dtype)
    value = library.numpy(akl.k3(library.array(0 * d), library.array(d)))
    assert value.dtype == dtype
    assert_allclose(value, true_k3(dtype), rtol=PROMISED[dtype], atol=0)


def test_the_usual_formula_would_fail_that_test():
    d = log_ratios(np.float32)
    assert (np.exp(d) - d - 1).min() < 0


@pytest.mark.parametrize("fast_expm1", [True, False])
@pytest.mark.parametrize("dtype", PROMISED)
def test_the_kernel_for_each_kind_of_cpu_keeps_its_digits(monkeypatch, fast_expm1, dtype):
    monkeypatch.setattr(for_numpy, "HAS_FAST_EXPM1", fast_expm1)
    d = log_ratios(dtype)
    assert_allclose(akl.k3(0 * d, d), true_k3(dtype), rtol=PROMISED[dtype], atol=0)


def test_the_table_is_accurate_halfway_between_its_entries_and_past_its_ends(monkeypatch):
    monkeypatch.setattr(for_numpy, "HAS_FAST_EXPM1", False)
    halves = np.r_[1:200, 200:16_300:99, 16_370:16_400] / 512
    sizes = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, INF)])
    d = np.concatenate([sizes, -sizes])
    with mpmath.workdps(50):
        exact = [float(mpmath.expm1(one) - one) for one in d.tolist()]
    assert_allclose(akl.k3(0.0, d), exact, rtol=PROMISED[np.float64])
    edges = np.array([0, INF, -INF, NAN, 1e300, -1e300, 2.0**44, -(2.0**44)])
    assert_array_equal(akl.k3(0.0, edges), [0, INF, INF, NAN, INF, 1e300, INF, 2**44 - 1])


def test_every_float32_around_the_switches_is_accurate(monkeypatch):
    first, last = np.array([0.125, 2], np.float32).view(np.int32)
    for start in range(first, last, 2**15):  # in pieces that fit the cache
        d = np.arange(start, start + 2**15, dtype=np.int32).view(np.float32)
        for side in (d, -d):
            wide = side.astype(float)
            exact = np.expm1(wide) - wide
            for fast_expm1 in (True, False):
                monkeypatch.setattr(for_numpy, "HAS_FAST_EXPM1", fast_expm1)
                assert np.abs(akl.k3(0.0, side) / exact - 1).max() < 2e-6


def test_compiled_k3_is_as_accurate_and_so_is_its_slope(autograd):
    inputs = [autograd.array(-log_ratios(dtype)) for dtype in PROMISED]
    functions = [functools.partial(akl.k3, ref_logprob=0 * logprob) for logprob in inputs]
    values, slopes = compiled_together(autograd, functions)(inputs)
    for index, (dtype, error) in enumerate(PROMISED.items()):
        assert_allclose(values[index], true_k3(dtype), rtol=error)
        for slope in (slopes[index], autograd.gradient(functions[index], inputs[index])):
            assert_allclose(slope, -np.expm1(log_ratios(dtype).astype(float)), rtol=error)


@pytest.mark.parametrize(("function", "slope_at_zero"), list(zip(ALL, [1, 0, 0, 0.5], strict=True)))
def test_masked_positions_have_no_gradient(autograd, function, slope_at_zero):
    logprob = autograd.array([-1, NAN, -100, -INF, -1], np.float32)
    ref = autograd.array([-1, 0, 0, -INF, NAN], np.float32)
    gradient = autograd.gradient(lambda x: function(x, ref, mask=[1, 0, 0, 0, 0]), logprob)
    assert_array_equal(gradient, [slope_at_zero, 0, 0, 0, 0])


def test_edges(library):
    logprob = library.array([-1, -INF, NAN, -INF, -1])
    ref = library.array([-INF, -1, -1, -INF, -1])
    for function, impossible in zip(ALL, [-INF, INF, INF, INF], strict=True):
        assert_array_equal(library.numpy(function(logprob, ref)), [INF, impossible, NAN, NAN, 0])
        assert_array_equal(library.numpy(function(logprob, ref, mask=library.array([0.0] * 5))), 0)
        clipped = library.numpy(function(logprob, ref, clip=3))
        assert_allclose(clipped, function(0, [-3, 3, NAN, NAN, 0]), rtol=1e-14)
    for coefficient in (-1, 0, 1, 2):
        assert library.numpy(akl.control_variate(logprob, ref, coefficient=coefficient))[0] == INF


@pytest.mark.parametrize("function", ALL)
@pytest.mark.parametrize(
    ("given", "returned"),
    [
        (np.float16, np.float32),
        (ml_dtypes.bfloat16, np.float32),
        (np.float32, np.float32),
        (">f4", np.float32),
        (np.float64, np.float64),
        (np.int8, np.float64),
    ],
)
def test_types(function, given, returned):
    values = np.array([-1, -2], given)
    assert (
        function(values, values[::-1]).dtype
        == function(values, -1.0, clip=np.float64(5)).dtype
        == returned
    )
    assert function([-1], [-2]).dtype == np.float64
    assert function(np.zeros((0, 3)), np.zeros((0, 3))).shape == (0, 3)


def test_half_precision_does_not_overflow(library):
    value = library.numpy(akl.k3(library.array([-12], np.float16), library.array([0], np.float16)))
    assert value.dtype == np.float32
    assert value == pytest.approx(162_741.79)


@given(
    hnp.mutually_broadcastable_shapes(num_shapes=3, max_dims=3),
    st.integers(0, 99),
    st.floats(-2, 2),
)
def test_identities_hold_for_any_shapes_and_inputs_are_left_alone(shapes, seed, coefficient):
    rng = np.random.default_rng(seed)
    sizes = list(shapes.input_shapes)
    sizes[seed % 2] = shapes.result_shape  # two that each stretch the other would be refused
    logprob, ref, mask = (np.array(-rng.exponential(size=shape)) for shape in sizes)
    logprob.flags.writeable = ref.flags.writeable = False
    d = (ref - logprob) * (mask < -1)
    value = akl.control_variate(logprob, ref, coefficient=coefficient, mask=mask < -1)
    assert value.shape == shapes.result_shape
    assert_allclose(value, -d + coefficient * np.expm1(d), atol=1e-12)
    assert_allclose(akl.k2(logprob, ref, mask=mask < -1), d * d / 2)


@given(hnp.arrays(np.float32, 20, elements=st.floats(allow_nan=False, width=32)))
def test_k3_is_never_negative(d):
    assert (akl.k3(0, d) >= 0).all()


@pytest.mark.parametrize("spread", [0.001, 0.1, 3])
def test_a_value_does_not_depend_on_its_neighbours(spread):
    d = np.random.default_rng(0).normal(0, spread, 700_001).astype(np.float32)
    assert_array_equal(akl.k3(0 * d, d)[::1999], [akl.k3(0, value) for value in d[::1999]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clip": 0}, "clip"),
        ({"clip": NAN}, "clip"),
        ({"mask": [0.5, 1]}, "holds 0.5"),
        ({"mask": [1, 1, 1]}, "shapes"),
        ({"logprob": ["a", "b"]}, "real numbers"),
        ({"logprob": [[1], [1, 2]]}, "unequal lengths"),
        ({"logprob": np.ma.array([1, 2])}, "mask"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        akl.k3(**{"logprob": [0, 0], "ref_logprob": [0, 0]} | arguments)


def _large_k3():
    return float(akl.k3(np.zeros(1 << 21), np.ones(1 << 21)).mean())


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_survive_a_fork_and_respect_affinity():
    expected = _large_k3()
    one_cpu = (0, {min(os.sched_getaffinity(0))})
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_large_k3).get(60) == expected
        pool.apply(os.sched_setaffinity, one_cpu)
        assert pool.apply(threads.usable_cpus) == 1


def test_small_arrays_start_no_thread(monkeypatch):
    monkeypatch.setattr(threads, "ThreadPoolExecutor", None)
    assert akl.k3(np.zeros(50_000), np.ones(50_000)) == pytest.approx(math.e - 2)


@pytest.mark.parametrize("scale", [1, 1e-6])
@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("kl(p||q)", lambda q, p: p * mpmath.log(p / q)),
        ("chi2", lambda q, p: (p - q) ** 2 / q),
        ("hellinger", lambda q, p: (mpmath.sqrt(p) - mpmath.sqrt(q)) ** 2 / 2),
        (
            "jensen-shannon",
            lambda q, p: (q * mpmath.log(2 * q / (p + q)) + p * mpmath.log(2 * p / (p + q))) / 2,
        ),
        ("total-variation", lambda q, p: abs(p - q) / 2),
    ],
)
def test_f_divergences_are_unbiased_and_non_negative(library, name, term, scale):
    q = np.array([0.75, 0.125, 0.125])
    p = q + scale * np.array([-0.5, 0.125, 0.375])
    values = library.numpy(
        akl.f_divergence(library.array(np.log(q)), library.array(np.log(p)), name)
    )
    with mpmath.workdps(50):
        exact = sum(
            term(mpmath.mpf(a), mpmath.mpf(b) / mpmath.fsum(p)) for a, b in zip(q, p, strict=True)
        )
    assert (values >= 0).all()
    assert q @ values == pytest.approx(float(exact), rel=1e-8, abs=0)


def test_f_divergences_where_the_reference_is_zero():
    names = "kl(p||q)", "chi2", "hellinger", "jensen-shannon", "total-variation"
    assert_allclose(
        [akl.f_divergence(-1, -INF, name) for name in names], [1, 1, 0.5, math.log(2) / 2, 1]
    )
