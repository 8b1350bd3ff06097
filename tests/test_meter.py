"""`Meter`, ragged rows and prompt ids. The oracle is `estimate` on one padded, labelled array."""

import dataclasses
import gc
import math
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
from pytest import approx

import approxkl as akl

REAL = akl.example_rollouts()
Q, P, MASK = REAL.logprob, REAL.ref_logprob, REAL.mask
GROUPS = np.unique(REAL.groups, return_inverse=True)[1]
SAMPLER = (Q + np.random.default_rng(0).normal(0.00125, 0.05, Q.shape)).astype(np.float32)
PROMPTS = [
    np.random.default_rng(group).integers(1, 50_000, 3 + group % 7).tolist() for group in GROUPS
]


def assert_same(result, expected, rel=1e-9):
    for name, value in dataclasses.asdict(expected).items():
        is_number = name in ("value", "stderr", "interval", "coefficient")
        assert getattr(result, name) == (approx(value, rel=rel) if is_number else value), name


def pieces(seed, rows=Q.shape[0]):
    rng = np.random.default_rng(seed)
    return np.split(rng.permutation(rows), np.sort(rng.integers(rows, size=9)))


def padded(rows, side):
    width = max(map(len, rows))
    gaps = [[0] * (width - len(row)) for row in rows]
    pairs = zip(gaps, rows, strict=True)
    return np.array([gap + row if side == "left" else row + gap for gap, row in pairs])


@pytest.mark.parametrize("aggregate", ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_any_split_among_updates_and_meters_gives_one_result(aggregate, weighted, seed):
    ref = Q + (P - Q) * (1, 0.3, 0.01)[seed]
    meters = akl.Meter(), akl.Meter(), akl.Meter()
    for index, rows in enumerate(pieces(seed)):
        wider = [np.pad(a[rows], ((0, 0), (index, 1))) for a in (Q, ref, MASK, SAMPLER)]
        meters[index % 3].update(*wider[:3], GROUPS[rows], wider[3] if weighted else None)
    merged = meters[0].merge(pickle.loads(pickle.dumps(meters[1]))).merge(meters[2])
    sampler = SAMPLER if weighted else None
    whole = akl.estimate(
        Q, ref, mask=MASK, groups=GROUPS, sampler_logprob=sampler, aggregate=aggregate
    )
    assert_same(merged.result(aggregate=aggregate), whole)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_library_matches_prompts_across_widths(library, side):
    xp, meter = pytest.importorskip(library), akl.Meter()
    # jax compiles each step anew for each shape, so its parts have one size.
    splits, parts = ([np.concatenate(pieces(0))], 2) if library == "jax.numpy" else (pieces(0), 3)
    widths = [set() for _ in range(32)]
    for rows in filter(len, splits):
        # Sorted by the prompt's length, the parts are padded to different widths.
        for part in filter(len, np.array_split(rows[np.argsort(GROUPS[rows] % 7)], parts)):
            ids = padded([PROMPTS[row] for row in part], side)
            meter.update(*map(xp.asarray, (Q[part], P[part], MASK[part].astype(np.int32), ids)))
            for group in GROUPS[part]:
                widths[group].add(ids.shape[1])
    assert max(map(len, widths)) > 1
    result, whole = meter.result(), akl.estimate(Q, P, mask=MASK, groups=GROUPS)
    assert result.clusters == 32
    assert_same(pickle.loads(pickle.dumps(meter)).result(), result)
    assert_same(result, whole, rel=1e-5 if library == "jax.numpy" else 1e-9)


@pytest.mark.parametrize("row_type", [list, np.array])
def test_ragged_rows_need_no_mask(row_type):
    sides = [[row_type(a[m].tolist()) for a, m in zip(side, MASK, strict=True)] for side in (Q, P)]
    meter, whole = akl.Meter(), akl.estimate(Q, P, mask=MASK, groups=GROUPS)
    meter.update(*sides, groups=PROMPTS)
    assert_same(meter.result(), whole)
    assert_same(akl.estimate(*sides, groups=PROMPTS), whole)
    assert akl.estimate(*sides, estimator="k3").value == approx(akl.k3(Q, P)[MASK].mean())


def test_a_prompt_that_starts_another_is_a_group_of_its_own():
    prompts = [[5, 6], [5, 6, 7], [6, 5], [5, 6], [4, 5, 6]]
    for groups in (prompts, padded(prompts, "left"), padded(prompts, "right")):
        assert akl.estimate(Q[:5], P[:5], groups=groups).clusters == 4


@pytest.mark.parametrize("pad", [0, 151_643])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_prompts_may_come_as_lists(pad, side):
    meter = akl.Meter()
    for width, rows in enumerate(filter(len, pieces(0))):
        ids = padded([[1] * (9 + width), *(PROMPTS[row] for row in rows)], side)[1:]
        meter.update(Q[rows], P[rows], MASK[rows], np.where(ids == 0, pad, ids).tolist())
    assert_same(meter.result(), akl.estimate(Q, P, mask=MASK, groups=GROUPS))


def test_unpadded_lists_stay_apart_a_row_at_a_time():
    meter = akl.Meter()
    for row, prompt in enumerate([[5, 6], [5, 6, 7], [4, 5, 6], [5, 6]]):
        meter.update(Q[row : row + 1], P[row : row + 1], groups=[prompt])
    assert meter.result().clusters == 3


@pytest.mark.parametrize("form", ["torch", "jax.numpy", "numpy", "dicts", "wide ids"])
def test_labels_are_compared_by_value(form):
    groups = {"dicts": [{"id": g} for g in GROUPS], "wide ids": (GROUPS << 32)[:, None]}.get(form)
    if groups is None:
        groups = list(map(pytest.importorskip(form).asarray, GROUPS))
    meter, whole = akl.Meter(), akl.estimate(Q, P, mask=MASK, groups=GROUPS)
    meter.update(Q, P, MASK, groups)
    assert_same(meter.result(), whole)
    assert_same(akl.estimate(Q, P, mask=MASK, groups=groups), whole)


def test_a_tensor_may_meet_a_reversed_array():
    meter = akl.Meter()
    meter.update(pytest.importorskip("torch").tensor(Q[::-1].copy()), P[::-1], MASK[::-1])
    assert_same(meter.result(), akl.estimate(Q, P, mask=MASK))


def test_draws_and_text_labels():
    meter, labels = akl.Meter(), [f"prompt {group}" for group in GROUPS]
    meter.update(Q[:100, 0], P[:100, 0], groups=labels[:100])
    meter.update(Q[100:, 0], P[100:, 0], groups=labels[100:])
    assert_same(meter.result(), akl.estimate(Q[:, 0], P[:, 0], groups=GROUPS))


def test_the_confidence_sets_the_interval():
    meter = akl.Meter()
    meter.update(Q, P, MASK, GROUPS)
    narrow, wide = meter.result(confidence=0.8), meter.result()
    assert_same(narrow, akl.estimate(Q, P, mask=MASK, groups=GROUPS, confidence=0.8))
    assert wide.interval[0] < narrow.interval[0] < narrow.interval[1] < wide.interval[1]


def test_merge_changes_neither_and_reset_starts_a_step():
    first, second = akl.Meter(), akl.Meter()
    first.update(Q[:100], P[:100], MASK[:100], range(100))
    second.update(Q[100:], P[100:], MASK[100:], range(100, 256))
    merged = first.merge(second)
    assert [one.result().clusters for one in (first, second, merged)] == [100, 156, 256]
    assert first.result(reset=True).clusters == 100
    assert (first.result().codes, merged.result().clusters) == (("empty",), 256)


def test_an_interrupted_result_resets_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    meter = akl.Meter()
    meter.update(Q, P, MASK, GROUPS)
    before = meter.result()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("approxkl.inference.meter.auto_interval", interrupt)
        meter.result(reset=True)
    assert meter.result() == before


def test_it_keeps_a_few_numbers_a_sequence_and_none_of_the_callers():
    meter, arrays = akl.Meter(), [np.tile(a, 100) for a in (Q, P, MASK)] + [GROUPS.copy()]
    meter.update(*arrays)
    before = meter.result()
    for array in arrays:
        array[...] = 0
    assert meter.result() == before and len(pickle.dumps(meter)) < 100 * len(Q)


def test_update_holds_no_graph():
    torch, meter = pytest.importorskip("torch"), akl.Meter()
    leaf = torch.tensor(Q, requires_grad=True)
    alive = weakref.ref(leaf)
    meter.update(leaf * 1, torch.tensor(P), torch.tensor(MASK))
    del leaf
    gc.collect()
    assert alive() is None and meter.result().reliable


@pytest.mark.parametrize("groups", [(8,), (8, 5)])
def test_update_reads_nothing_back(groups):
    torch, meter = pytest.importorskip("torch"), akl.Meter()
    values = torch.empty(8, 20, device="meta", dtype=torch.bfloat16)  # it has no values to read
    meter.update(values, values, values > 0, torch.empty(groups, device="meta", dtype=int), values)
    assert repr(meter) == "Meter(8 rows)"
    with pytest.raises(NotImplementedError, match="meta"):
        meter.result()


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize(
    ("side", "value"), [(0, math.nan), (1, math.nan), (0, -math.inf), (1, math.inf), (2, math.nan)]
)
def test_a_nan_is_left_out_and_reported(library, side, value):
    xp, meter = pytest.importorskip(library), akl.Meter()
    arrays, mask = [np.where(MASK, a, np.float32("nan")) for a in (Q, P, SAMPLER)], MASK.copy()
    arrays[side][3, :2], mask[3, :2] = value, False
    logprob, ref, sampler = map(xp.asarray, arrays)
    meter.update(logprob, ref, xp.asarray(MASK.copy()), sampler_logprob=sampler)
    result, rest = meter.result(), akl.estimate(Q, P, mask=mask, sampler_logprob=SAMPLER)
    assert result.interval == approx(rest.interval, rel=1e-5) and not result.reliable
    assert "2 counted tokens" in result.warnings[result.codes.index("nan")]


def test_data_cannot_stop_a_run():
    meter = akl.Meter()
    for empty in ([], [[], []], np.zeros((0, 7)), np.zeros((3, 0))):
        meter.update(empty, empty)
    assert meter.result().codes == ("empty",) and "NaN" in str(meter.result())
    meter.update(Q[:2], P[:2], 0 * MASK[:2])
    meter.update(Q[:1] * math.nan, P[:1])
    assert meter.result().codes == ("empty", "nan") and math.isnan(meter.result().value)
    meter.update(Q, P, MASK)
    assert meter.result().interval == approx(akl.estimate(Q, P, mask=MASK).interval)
    meter.update([[-1.0]], [[-math.inf]])
    assert meter.result().value == math.inf

    meter = akl.Meter()
    meter.update(Q[:4], P[:4], groups=[1, None, math.nan, 2])
    assert "no-label" in meter.result().codes


def test_bfloat16_tensors_are_named():
    torch, meter = pytest.importorskip("torch"), akl.Meter()
    ref = Q + (P - Q) / 1000
    meter.update(*(torch.tensor(a).bfloat16() for a in (Q, ref)), torch.tensor(MASK))
    rounded = [a.astype(ml_dtypes.bfloat16) for a in (Q, ref)]
    assert_same(meter.result(), akl.estimate(*rounded, mask=MASK))
    assert "low-precision" in meter.result().codes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Q, P[:, 1:]), "but ref_logprob has shape"),
        ((Q, P, MASK[0]), "but mask has shape"),
        ((Q[None], P[None]), "2-D"),
        ((Q, P, MASK, GROUPS[1:]), "one label for each"),
        (([[-1.0], [-1.0, -2.0]], [[-1.0, -2.0], [-1.0]]), "differ in their lengths"),
        ((Q, P, MASK, Q), "must be of token ids"),
        ((Q[0], P[0]), "cannot hold both .* and draws"),
        ((Q, P, MASK, GROUPS), "no groups and .* labels"),
    ],
)
def test_wrong_shapes_raise_and_lose_nothing(arguments, message):
    meter = akl.Meter()
    meter.update(Q, P, MASK)
    with pytest.raises(ValueError, match=message):
        meter.update(*arguments)
    assert meter.result() == akl.estimate(Q, P, mask=MASK)


def test_a_traced_update_is_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(akl.Meter().update)(Q, P)
