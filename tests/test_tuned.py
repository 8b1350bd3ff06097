"""Each tuned path against the readable formula, and under the transforms that users apply.

Other files test the readable formulas against mpmath and scipy.
"""

import contextlib
import itertools
import math
from functools import partial

import mpmath
import numpy as np
import pytest
from compiling import compiled_together
from conftest import Library
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import approxkl as akl
from approxkl._arrays import namespace
from approxkl._kernels import for_numpy
from approxkl.estimators import k3_of, log_ratio_of
from approxkl.logits import sum_of_k3

torch = pytest.importorskip("torch")

from operations import Operations  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402

from approxkl._kernels import torch_logits  # noqa: E402

INF, NAN = math.inf, math.nan
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(values, dtype=torch.float64):
    return torch.tensor(np.array(values), dtype=dtype, device=DEVICE)


def normal(*shape, seed=0, dtype=torch.float64):
    return tensor(np.random.default_rng(seed).normal(size=shape), dtype)


def readable_kl(logits, ref_logits, mask=None):
    if mask is not None:
        where = namespace(logits).where
        logits, ref_logits = (where(mask[..., None], side, 0.0) for side in (logits, ref_logits))
    return sum_of_k3(logits, ref_logits)


def with_gradients(function, *sides):
    sides = [side.detach().requires_grad_() for side in sides]
    value = function(*sides)
    upstream = 2 + normal(*value.shape, seed=9, dtype=value.dtype).tanh()
    return value.detach(), *torch.autograd.grad(value, sides, upstream, materialize_grads=True)


@pytest.fixture(params=["host", "device"])
def small_blocks(request, monkeypatch):
    """Cut even small logits into blocks, and take a GPU's branches on any machine."""
    monkeypatch.setattr(torch_logits, "_DEVICE_BLOCK", 200)
    if request.param == "device":
        monkeypatch.setattr(torch_logits, "_is_on_host", lambda _: False)


@pytest.fixture
def readable(monkeypatch):
    """Within this, eager tensors take the readable formulas."""

    @contextlib.contextmanager
    def within():
        with monkeypatch.context() as patch:
            for module in ("_kernels", "_arrays"):
                patch.setattr(f"approxkl.{module}.is_plain_torch", lambda *_: False)
            yield

    return within


def rows_of_every_kind():
    """Return 4 × 6 rows of 50 logits, and a mask."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (24, 50))
    ref = logits + np.geomspace(1e-7, 30, 24)[:, None] * rng.normal(size=logits.shape)
    ref[2], ref[9] = logits[2], ref[9] + 40
    logits[12, :5] = ref[12, :5] = logits[13, :5] = ref[14, :5] = -INF
    logits[15, 0] = ref[15, 0] = 25
    logits[16, 0] = -1e9
    logits[3], ref[4], ref[17, 0] = NAN, -INF, INF
    mask = ~np.isin(np.arange(24), [3, 4, 5, 17])
    return logits.reshape(4, 6, 50), ref.reshape(4, 6, 50), mask.reshape(4, 6)


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 0), (5, 4), (2, 3, 11)])
@pytest.mark.parametrize("most", [1, 4, 12, 100])
def test_blocks_cover_an_array_once_and_in_order(shape, most):
    whole = np.arange(math.prod(shape)).reshape(shape)
    parts = [whole[block].ravel() for block in for_numpy.blocks_of(shape, most)]
    assert_array_equal(np.concatenate(parts), whole.ravel())
    assert max(map(len, parts)) == len(parts[0]) <= most


@pytest.mark.parametrize(
    ("types", "value_error", "slope_error"),
    [
        ((torch.float64, torch.float64), 1e-8, 1e-7),
        ((torch.float32, torch.float32), 1e-3, 1e-3),
        ((torch.bfloat16, torch.bfloat16), 1e-3, 2**-8),
        ((torch.bfloat16, torch.float32), 1e-3, 2**-8),
    ],
)
def test_logits_and_both_gradients(small_blocks, types, value_error, slope_error):
    *sides, mask = rows_of_every_kind()
    sides, mask = list(map(tensor, sides, types)), tensor(mask, torch.bool)
    value, *slopes = with_gradients(lambda a, b: akl.kl_from_logits(a, b, mask=mask), *sides)
    exact, *exact_slopes = with_gradients(
        lambda a, b: readable_kl(a, b, mask), *(side.double() for side in sides)
    )
    rounding = torch.finfo(value.dtype).eps ** 2 * 10  # the square of the normalisers' error
    assert_close(value.double(), exact, rtol=value_error, atol=rounding)
    assert exact.isinf().any() and not value[~mask].any()
    for side, slope, expected in zip(sides, slopes, exact_slopes, strict=True):
        assert slope.dtype == side.dtype and not slope[~mask].any()
        floor = 1e-7 if value.dtype == torch.float32 else 1e-15
        error = (slope - expected).norm(dim=-1)
        assert (error <= slope_error * expected.norm(dim=-1) + floor * (exact < 1e-7)).all()


@pytest.mark.parametrize("tokens", [50, 256, 299])
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-7), (np.float32, 1e-3)])
def test_jax_logits_and_both_gradients(tokens, dtype, error):
    jax = Library("jax").module
    *sides, mask = rows_of_every_kind()
    sides = [np.tile(side, 6)[..., :tokens].astype(dtype) for side in sides]

    @jax.jit
    def with_slopes(*sides):
        value, back = jax.vjp(lambda a, b: akl.kl_from_logits(a, b, mask=mask), *sides)
        return value, *back(jax.numpy.ones_like(value))

    value, *slopes = map(np.asarray, with_slopes(*sides))
    wide = [torch.tensor(side, dtype=torch.float64, requires_grad=True) for side in sides]
    exact = readable_kl(*wide, torch.tensor(mask))
    exact_slopes = [slope.numpy() for slope in torch.autograd.grad(exact.sum(), wide)]
    exact = exact.detach().numpy()
    assert_allclose(value, exact, rtol=error, atol=10 * np.finfo(dtype).eps ** 2)
    for slope, expected in zip(slopes, exact_slopes, strict=True):
        sizes = np.linalg.norm([slope - expected, expected], axis=-1)
        assert (sizes[0] <= error * sizes[1] + np.finfo(dtype).eps * (exact < 1e-7)).all()


def test_jax_hessians_and_vmap():
    jax = Library("jax").module
    logits, ref, _ = rows_of_every_kind()
    sides = [side.reshape(24, 50)[[2, 8, 12, 13, 20], :8] for side in (logits, ref)]
    found = jax.jit(jax.vmap(jax.hessian(akl.kl_from_logits, (0, 1))))(*sides)
    expected = torch.vmap(torch.func.hessian(readable_kl, (0, 1)))(*map(torch.tensor, sides))
    assert_allclose(np.array(found), np.array(expected), atol=1e-12, equal_nan=False)
    assert akl.kl_from_logits(jax.numpy.asarray(sides[0][:0]), sides[1][0]).shape == (0,)


def test_numpy_logits():
    logits, ref, mask = rows_of_every_kind()
    expected = readable_kl(logits, ref, mask)
    assert_allclose(akl.kl_from_logits(logits, ref, mask=mask), expected, rtol=1e-8, atol=1e-30)


@pytest.mark.parametrize(
    "views",
    [
        lambda a, b: (a[0, 0], b[0, 0]),
        lambda a, b: (a[0, 0], a[0, 0] + 1e-8 * b[0, 0]),  # one row, with a tiny KL
        lambda a, b: (a[:0], b[:0]),
        lambda a, b: (a[:, :0], b[:, :0]),
        lambda a, b: (a[:, :-1], b[:, 1:]),
        lambda a, b: (a.transpose(0, 2), b.transpose(0, 2)),
        lambda a, b: (a, b[0, 0]),
        lambda a, b: (a[0], b),
        lambda a, b: (a, a),
        lambda a, b: (a[..., :1], b[..., :1]),
    ],
)
def test_logits_of_any_shape_and_stride(small_blocks, views):
    sides = normal(3, 7, 40), normal(3, 7, 40, seed=1)
    assert_close(
        with_gradients(lambda a, b: akl.kl_from_logits(*views(a, b)), *sides),
        with_gradients(lambda a, b: readable_kl(*views(a, b)), *sides),
        rtol=1e-7,
        atol=1e-15,
    )


def test_a_mask_may_have_more_axes_than_the_logits():
    logits, ref, mask = normal(5), normal(5, seed=1), tensor([1, 0, 1], torch.bool)
    assert_close(
        with_gradients(lambda a, b: akl.kl_from_logits(a, b, mask=mask), logits, ref),
        with_gradients(lambda a, b: readable_kl(a, b, mask), logits, ref),
    )


@pytest.mark.parametrize("function", [akl.kl_from_logits, akl.k3])
def test_derivatives_of_both_orders_in_every_mode(function):
    sides = [normal(3, 4, seed=seed).requires_grad_() for seed in (0, 1)]
    mask = tensor([1, 0, 1])[(...,) if function is akl.kl_from_logits else (..., None)]

    def masked(a, b):
        return function(a, b, mask=mask)

    assert torch.autograd.gradcheck(
        masked,
        sides,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )
    assert torch.autograd.gradgradcheck(masked, sides, check_batched_grad=True)


def test_the_hessian_at_a_tie_is_the_fisher_matrix():
    """As a natural-gradient step takes it: from one tensor, detached on one side or on neither."""
    logits = normal(5)
    q = logits.softmax(-1)
    for hessian in (torch.autograd.functional.hessian, lambda f, x: torch.func.hessian(f)(x)):
        assert_close(
            hessian(lambda x: akl.kl_from_logits(x, logits), logits), q.diag() - q.outer(q)
        )
        assert_close(
            hessian(lambda x: akl.kl_from_logits(logits, x), logits), q.diag() - q.outer(q)
        )
        assert_close(hessian(lambda x: akl.kl_from_logits(x, x), logits), 0 * q.diag())


def test_a_reference_made_from_the_logits_is_not_counted_twice():
    logits = normal(2, 5).requires_grad_()
    slopes = [
        torch.autograd.grad(function(logits, 2 * logits).sum(), logits, create_graph=True)
        for function in (akl.kl_from_logits, readable_kl)
    ]
    assert_close(*slopes)


def top_k(a, b, mask, **options):
    head = {"head_logprob": a - 5, "head_ref_logprob": b - 5, "in_head": False}
    return akl.kl_top_k(a[..., 0], b[..., 0], **head, mask=mask[..., 0], **options)


FUNCTIONS = {
    "k1": akl.k1,
    "k2": akl.k2,
    "k3": akl.k3,
    "control_variate": lambda a, b, **rest: akl.control_variate(a, b, coefficient=0.5, **rest),
    "kl_penalty": akl.kl_penalty,
    "weighted": lambda a, b, **rest: akl.kl_penalty(a, b, sampler_logprob=-1.0, **rest),
    "kl_from_logits": lambda a, b, mask: akl.kl_from_logits(a, b, mask=mask[..., 0]),
    "kl_top_k": top_k,
    "kl_top_k with k1": partial(top_k, estimator="k1"),
    "kl_lower_bound": lambda a, b, mask: akl.kl_lower_bound(a - 5, b - 5, mask=mask[..., 0]),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_vmap_and_gradients_for_each_example(function):
    logprob, ref, mask = normal(4, 3, 5), normal(4, 3, 5, seed=1), normal(4, 3, 5, seed=2) > 0

    def masked(a, b, mask):
        return function(a, b, mask=mask)

    assert_close(torch.vmap(masked)(logprob, ref, mask), masked(logprob, ref, mask))
    by_mask = torch.vmap(masked, (None, None, 0))(logprob[0], ref[0], mask)
    assert_close(by_mask, masked(logprob[:1].expand_as(ref), ref[:1].expand_as(ref), mask))
    slopes = torch.vmap(torch.func.grad(lambda *all: masked(*all).sum()))(logprob, ref, mask)
    masked(logprob.requires_grad_(), ref, mask).sum().backward()
    assert_close(slopes, logprob.grad)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_autocast_checkpoints_and_inference_mode_change_nothing(function):
    sides = [normal(3, 5, seed=seed, dtype=torch.bfloat16) for seed in (0, 1)]
    mask = sides[0] > -0.5

    def masked(a, b):
        return function(a, b, mask=mask).mul_(2)  # a result may be changed in place

    def checkpointed(a, b):
        return checkpoint(masked, a, b, use_reentrant=False)

    expected = with_gradients(masked, *sides)
    assert expected[0].dtype == torch.float32
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_close(with_gradients(masked, *sides), expected, rtol=0, atol=0)
    assert_close(with_gradients(checkpointed, *sides), expected, rtol=0, atol=0)
    with torch.inference_mode():
        assert_close(masked(*sides), expected[0], rtol=0, atol=0)
        ref, mask = sides[1].clone(), mask.clone()
    assert_close(masked(sides[0], ref), expected[0], rtol=0, atol=0)
    assert_close(with_gradients(lambda a: masked(a, ref), sides[0]), expected[:2], rtol=0, atol=0)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_no_float64_is_made_from_narrower_inputs(function, device):
    sides = [normal(3, 5, seed=seed, dtype=torch.float32).to(device) for seed in (0, 1)]
    sides[1][0] = sides[0][0] + 1e-6 * sides[1][0]
    with Operations() as operations:
        function(sides[0].requires_grad_(), sides[1], mask=np.ones((3, 5))).sum().backward()
    # A Python number is a float64 on the host, until it is narrowed there.
    types = {made.dtype for made in operations.made if made.ndim or not made.is_cpu}
    assert torch.float32 in types and torch.float64 not in types


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_recorders_and_a_wider_default_type(function):
    sides = [normal(3, 5, seed=seed, dtype=torch.float32) for seed in (0, 1)]
    sides[0][0, 1] = -1e9
    mask = tensor(np.ones((3, 5)), torch.bool)

    def masked(a, b):
        return function(a, b, mask=mask)

    def saving_all(a, b):
        contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: True)
        return checkpoint(masked, a, b, use_reentrant=False, context_fn=contexts)

    expected = with_gradients(masked, *sides)
    assert_close(with_gradients(saving_all, *sides), expected, equal_nan=True)
    if function is not FUNCTIONS["kl_from_logits"]:  # which reads its result, to refuse empty rows
        assert_close(make_fx(masked)(*sides[::-1])(*sides), expected[0], equal_nan=True)
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(with_gradients(masked, *sides), expected, equal_nan=True)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_ban_by_the_least_float_under_loss_scaling(autograd):
    least = np.finfo(np.float32).min
    logits, ref = (autograd.array(side, np.float32) for side in ([1, 2, least], [1, 2.5, 0]))
    slope = math.e / (1 + math.e) ** 2 / 2 * np.array([1, -1, 0])
    found = autograd.gradient(lambda x: 1024 * akl.kl_from_logits(x, ref), logits)
    assert_allclose(found, 1024 * slope, rtol=1e-5)
    far = autograd.array([1, 2.5, -1e9], np.float32)
    found = autograd.gradient(lambda x: akl.kl_from_logits(ref, x), far)
    assert_allclose(found, softmax([1, 2.5, -1e9]) - softmax([1, 2.5, 0]), rtol=1e-5)


def test_a_banned_token_s_backward_pass_in_inference_mode():
    logits, ref = tensor([[1, 2, -INF]]).requires_grad_(), tensor([[1, 2.5, 0]])
    kl = akl.kl_from_logits(logits, ref).sum()
    with torch.inference_mode():
        kl.backward()
    assert_close(logits.grad, torch.autograd.grad(readable_kl(logits, ref).sum(), logits)[0])


def test_jax_with_a_constant_reference_or_a_symbolic_vocabulary():
    jax, rng = Library("jax").module, np.random.default_rng(0)
    logits = rng.normal(10, 3, (64, 1000)).astype(np.float32)
    ref = (logits + rng.normal(100, 6e-4, logits.shape)).astype(np.float32)
    expected = readable_kl(logits.astype(float), ref.astype(float))
    constant = jax.numpy.asarray(logits)
    assert_allclose(jax.jit(lambda x: akl.kl_from_logits(x, ref))(logits), expected, rtol=1e-3)
    assert_allclose(jax.jit(lambda: akl.kl_from_logits(constant, ref))(), expected, rtol=1e-3)
    export = pytest.importorskip("jax.export")
    any_shape = jax.ShapeDtypeStruct(export.symbolic_shape("b, v"), np.float32)
    exported = export.export(jax.jit(akl.kl_from_logits))(any_shape, any_shape)
    assert_allclose(exported.call(logits, ref), expected, rtol=1e-3)


@pytest.mark.parametrize("padding", [0, -INF, NAN])
@pytest.mark.parametrize("name", ["k3", "kl_penalty", "weighted"])
def test_the_mean_of_an_empty_row_puts_no_nan_in_the_gradient(autograd, name, padding):
    logprob, mask = autograd.array([[-1.0, -2], [padding] * 2]), autograd.array([[1.0, 1], [0, 0]])

    def mean(x):
        return FUNCTIONS[name](x, -1.5, mask=mask).sum(-1) / mask.sum(-1)

    slope = autograd.gradient(mean, logprob)
    assert slope[0].all() and not slope[1].any()


def test_only_the_inputs_and_a_few_numbers_a_row_are_kept():
    sides = [normal(16, 1000, seed=seed).requires_grad_() for seed in (0, 1)]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        akl.kl_from_logits(*sides)
    sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in kept}
    assert [sizes.pop(side.data_ptr()) for side in sides] == [16 * 1000 * 8] * 2
    assert sum(sizes.values()) <= 16 * 10 * 8


def test_nothing_as_large_as_the_logits_is_made_but_their_gradient(small_blocks):
    *sides, mask = rows_of_every_kind()
    logits, ref = (tensor(np.tile(side, (2, 1, 1)), torch.bfloat16) for side in sides)
    with Operations() as operations:
        kl = akl.kl_from_logits(logits.requires_grad_(), ref, mask=np.tile(mask, (2, 1)))
        (slope,) = torch.autograd.grad(kl.sum(), logits)
    storages = [made.untyped_storage() for made in operations.made]
    large = {one.data_ptr() for one in storages if one.nbytes() >= logits.nbytes}
    assert large == {logits.data_ptr(), ref.data_ptr(), slope.data_ptr()}


def test_a_device_is_read_once(monkeypatch):
    reads, to_host = [], torch_logits._to_host
    monkeypatch.setattr(torch_logits, "_is_on_host", lambda _: False)
    monkeypatch.setattr(torch_logits, "_to_host", lambda x: reads.append(x) or to_host(x))
    logits, ref, mask = map(tensor, rows_of_every_kind())
    with Operations() as operations:
        with_gradients(lambda a, b: akl.kl_from_logits(a, b, mask=mask), logits, ref)
    assert [read.shape for read in reads] == [mask.shape]
    assert not [name for name in operations.names if "scalar_dense" in name or "nonzero" in name]


def test_blocks_of_masked_rows_are_not_worked(monkeypatch):
    monkeypatch.setattr(torch_logits, "_DEVICE_BLOCK", 400)
    logits, ref = (normal(32, 100, seed=seed).cpu() for seed in (0, 1))
    mask = torch.arange(32) // 8 % 2
    with Operations() as operations:
        akl.kl_from_logits(logits.requires_grad_(), ref, mask=mask).sum().backward()
    assert sum(operations.weights) == 2 * 16 * 100


EDGES = [0, 1e-20, -1e-4, 0.2, -0.25, 0.26, 1, -3, 39, 41, -60, 100, 800, -800, INF, -INF, NAN]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
def test_torch_k3_keeps_its_digits(dtype, error):
    sizes = np.concatenate([np.geomspace(1e-9, 80, 2000), np.linspace(0.01, 1.1, 2000)])
    log_ratio = tensor(np.concatenate([sizes, -sizes]), dtype)
    with mpmath.workdps(50):
        expected = [float(mpmath.expm1(d) - d) for d in log_ratio.tolist()]
    assert_allclose(akl.k3(0.0, log_ratio).cpu(), expected, rtol=error)


@pytest.mark.parametrize("name", ["k3", "kl_penalty", "weighted"])
@pytest.mark.parametrize("clip", [None, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torch_k3_and_penalty_at_every_edge(readable, name, clip, dtype):
    rows = list(itertools.product(EDGES, EDGES, [0, 1]))
    logprob, ref, mask = tensor(rows, dtype).T

    def masked(a, b):
        return FUNCTIONS[name](a, b, mask=mask, clip=clip)

    with readable():
        expected = with_gradients(masked, logprob, ref)
    found = with_gradients(masked, logprob, ref)
    assert_close(found, expected, rtol=4e-6, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mask_type", [None, bool, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("clip", [None, 2])
def test_numpy_k3_with_masks_clips_and_views(monkeypatch, dtype, mask_type, clip):
    monkeypatch.setattr(for_numpy, "_K3_BLOCK_BYTES", 256)
    rng = np.random.default_rng(0)
    logprob, ref = rng.choice(EDGES, (2, 3, 9, 70)).astype(dtype)
    marks = None if mask_type is None else rng.integers(2, size=(9, 70)).astype(mask_type)
    for view in (..., np.s_[..., ::-3], np.s_[..., :0], np.s_[..., 2, 5]):
        sides, mask = (logprob[view], ref[0][view]), None if marks is None else marks[view]
        found = akl.k3(*sides, mask=mask, clip=clip)
        assert found.dtype == dtype
        assert_array_equal(found, k3_of(log_ratio_of(*sides, mask, clip)), strict=True)


def test_a_stray_value_is_found_in_a_mask_s_last_block():
    mask = np.ones(10**6)
    mask[-1] = 0.5
    with pytest.raises(ValueError, match=r"holds 0\.5"):
        akl.k3(np.zeros(10**6), 1.0, mask=mask)


@pytest.mark.parametrize(
    ("backend", "names"),
    [("inductor", ["k1"]), ("aot_eager", ["k2", "k3", "control_variate", "kl_penalty"])],
)
def test_a_traced_clip(autograd, backend, names):
    """They all clip by one function, so code is generated for the simplest alone."""
    logprob, ref = (autograd.array(side, np.float32) for side in ([-1, -9, -2], [-1.5, -1, -8]))
    functions = [lambda x, clip, f=FUNCTIONS[name]: f(x, ref, clip=clip) for name in names]
    compiled, inputs = compiled_together(autograd, functions, backend), [logprob] * len(names)
    values, slopes = compiled(inputs, autograd.array(2.0))
    for name, function, value, slope in zip(names, functions, values, slopes, strict=True):
        eager = partial(function, clip=2.0)
        assert_allclose(value, autograd.numpy(eager(logprob)), 2e-6, err_msg=name, strict=True)
        assert_allclose(slope, autograd.gradient(eager, logprob), 2e-6, err_msg=name)
    assert np.isnan(compiled(inputs, autograd.array(-2.0))[0]).all()
