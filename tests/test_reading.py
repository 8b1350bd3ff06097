"""Every format, as people save it, gives the arrays that were saved."""

import csv
import io
import json
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import approxkl as akl
from approxkl.io import columns

REAL = akl.example_rollouts()
Q, P, MASK = (a[::16].astype(float).round(6) for a in (REAL.logprob, REAL.ref_logprob, REAL.mask))
MASK = MASK > 0
GROUP = np.arange(len(Q)) // 2
ARRAYS = {"logprob": Q, "ref_logprob": P, "mask": MASK, "group": GROUP}
RAGGED = [
    {"logprob": q[m].tolist(), "ref_logprob": p[m].tolist(), "group": int(g)}
    for q, p, m, g in zip(Q, P, MASK, GROUP, strict=True)
]
ROW, POSITION = MASK.nonzero()
TOKENS = pd.DataFrame(
    {
        "sequence": ROW,
        "position": POSITION,
        "group": GROUP[ROW],
        "logprob": Q[MASK],
        "ref_logprob": P[MASK],
    }
)
CSV = TOKENS.to_csv(index=False)
LISTS = {name: values.tolist() for name, values in ARRAYS.items()}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def draw_nothing(monkeypatch):
    """Leave the figures' files empty, for a test that reads only tables and text."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def assert_is_the_sample(rollouts):
    assert_allclose(rollouts.logprob[rollouts.mask], Q[MASK], rtol=1e-12)
    assert_allclose(rollouts.ref_logprob[rollouts.mask], P[MASK], rtol=1e-12)
    assert_array_equal(rollouts.mask.sum(axis=1), MASK.sum(axis=1))
    assert_array_equal(rollouts.groups, GROUP)


def save_torch(path, document):
    torch = pytest.importorskip("torch")
    torch.save(document(torch.tensor), path)


WRITERS = {
    "a.npz": lambda path: np.savez(path, **ARRAYS, unused=np.array([None])),
    "a.safetensors": lambda path: pytest.importorskip("safetensors.numpy").save_file(ARRAYS, path),
    "a.pt": lambda path: save_torch(
        path, lambda t: {"batch": {k: t(v) for k, v in ARRAYS.items()}}
    ),
    "samples.pt": lambda path: save_torch(
        path, lambda t: {"samples": [{k: t(np.array(v)) for k, v in r.items()} for r in RAGGED]}
    ),
    "sequences.parquet": lambda path: pd.DataFrame(RAGGED).to_parquet(path),
    "tokens.parquet": lambda path: TOKENS.to_parquet(path),
}
TEXTS = {
    "arrays.json": json.dumps(LISTS),
    "records.json": json.dumps(RAGGED, indent=1),
    "pandas.json": TOKENS.to_json(),
    "really lines.json": lines(RAGGED),
    "ragged.jsonl": lines(RAGGED).replace("\n", "\n\n"),
    "tokens.jsonl": TOKENS.to_json(orient="records", lines=True),
    "batches.jsonl": lines(
        {k: v[part] for k, v in LISTS.items()} for part in (slice(6), slice(6, None))
    ),
    "plain.csv": CSV,
    "tabs.tsv": CSV.replace(",", "\t"),
    "decimal commas.csv": TOKENS.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas.csv": TOKENS.to_csv(index=False, decimal=","),
    "index.CSV": TOKENS.to_csv(),
    "shuffled.csv": TOKENS.sample(frac=1, random_state=0).to_csv(index=False),
    "header.csv": CSV.replace("ref_logprob", " Ref Logprob ").replace("sequence", "SEQUENCE"),
    "titles.csv": "Run 12: logprob, by step\n,,,\n" + CSV.replace("\n3,", "\n,,,,\n\n3,"),
    "minus signs.csv": CSV.replace(",-", ",−"),
    "no sequence.csv": TOKENS.drop(columns="sequence").to_csv(index=False),
    "numbered within groups.csv": TOKENS.assign(sequence=ROW % 2).to_csv(index=False),
    "joined.csv": TOKENS[:99].to_csv(index=False) + TOKENS[99:].to_csv(index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_binary_formats(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_is_the_sample(akl.read_rollouts(tmp_path / name))


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_binary_file_is_refused(cli, name):
    WRITERS[name](path := Path(name))
    path.write_bytes(path.read_bytes()[:-200])
    status, _, error = cli("audit", path)
    assert status == 2 and name in error


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize("name", TEXTS)
def test_text_formats(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(TEXTS[name], encoding, newline=newline)
    assert_is_the_sample(akl.read_rollouts(tmp_path / name))


def test_bfloat16_is_read_as_it_was_stored(tmp_path):
    short = {"logprob": Q.astype(ml_dtypes.bfloat16), "ref_logprob": P.astype(ml_dtypes.bfloat16)}
    pytest.importorskip("safetensors.numpy").save_file(short, tmp_path / "a.safetensors")
    assert_array_equal(
        akl.read_rollouts(tmp_path / "a.safetensors").logprob, short["logprob"].astype("f4")
    )


@pytest.mark.parametrize(
    "names",
    [
        "per_token_logps ref_per_token_logps sampling_per_token_logps completion_mask",
        "old_log_probs ref_log_prob rollout_log_probs response_mask",
        "action_log_probs base_action_log_probs rollout_log_probs action_mask",
        "new_logprobs ref_logprobs vllm_logprobs response_mask",
        "prev_logprobs reference_policy_logprobs generation_logprobs token_loss_mask",
        "log_probs ref_log_probs rollout_log_probs loss_masks",
    ],
)
def test_each_frameworks_names(tmp_path, names):
    np.savez(tmp_path / "a.npz", **dict(zip(names.split(), (Q, P, Q - 1, MASK), strict=True)))
    rollouts = akl.read_rollouts(tmp_path / "a.npz", group_size=2)
    assert_is_the_sample(rollouts)
    assert_array_equal(rollouts.sampler_logprob, Q - 1)


def test_the_choice_among_fields_is_stated_and_can_be_overridden(cli):
    np.savez(
        "a.npz",
        old_log_probs=Q,
        log_probs=2 * Q,
        ref_log_prob=P,
        rollout_log_probs=3 * Q,
        mask=MASK,
    )
    assert "the policy is old_log_probs, not log_probs" in cli("audit", "a.npz")[1]
    swapped = akl.read_rollouts("a.npz", policy="rollout_log_probs", reference="old_log_probs")
    assert_array_equal([swapped.logprob, swapped.ref_logprob], [3 * Q, Q])
    assert swapped.sampler_logprob is None


@pytest.mark.parametrize("extra", [{}, {"next_token_logprobs": np.zeros((1, 2, 5), np.float16)}])
def test_a_recording_of_version_1_without_a_flag_opens_whole(extra):
    saved = {name: getattr(REAL, name)[:16] for name in ("logprob", "ref_logprob", "exact_kl")}
    saved |= {"tokens": REAL.tokens[:16].astype(np.int32), "mask": REAL.mask[:16]}
    saved |= {"text": REAL.text[:16]}
    prompts = {"group": np.arange(16) // 8, "prompts": np.array(["a", "b"])}
    np.savez_compressed("a.npz", **saved, **prompts, **extra, approxkl_format=1)
    rollouts = akl.read_rollouts("a.npz")
    for name, array in saved.items():
        assert_array_equal(getattr(rollouts, name), array, strict=True)
    assert_array_equal(rollouts.groups, prompts["group"])
    assert rollouts.on_policy and akl.audit(rollouts).notes == ()


def test_tokens_text_stays_text(tmp_path):
    words = ["NA", "1", " a,b\n", '"', "total"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["token", "logprob", "ref_logprob"], *([w, -1, -2] for w in words)]
        )
    assert akl.read_rollouts(tmp_path / "a.csv").tokens.tolist() == words


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "", "no tokens"),
        ("a.csv", "logprob,ref_logprob\n", "no tokens"),
        ("a.csv", "x,y\n-1,-2\n", "Fields found: x, y"),
        ("a.txt", "# q p\n-1 -2\n", "Fields found: q, p"),
        ("a.csv", "logprob,loss\n-1,2\n", "--reference"),
        ("a.csv", "logprob,logprob,ref_logprob\n-1,-2,-3\n", "could each be the policy"),
        ("a.csv", CSV[: CSV.rindex(",")], "cut short"),
        ("a.csv", "logprob,ref_logprob\n-1,5,-2,5\n", "line 2 has 4 cells"),
        ("a.csv", "logprob,ref_logprob\n-1,-2\nx,-2\n", "line 3 is 'x'"),
        ("a.csv", "logprob;ref_logprob\n-1.5;-2\n-9,999;-2\n", "ambiguous"),
        ("a.csv", "logprob,ref_logprob\n-1,-2\n-1,\n-3,-4\n", "missing or NaN at position 1"),
        ("a.csv", CSV + "Total,,,-1,-2\n", "not a token"),
        ("a.csv", CSV + CSV.splitlines()[1], "both position 0 of sequence 0"),
        ("a.csv", CSV.replace("\n3,", "\n,"), "sequence is empty"),
        ("a.jsonl", lines(RAGGED)[:-30], "line 16 is not valid JSON"),
        ("a.jsonl", lines([*RAGGED, {"logprob": [-1]}]), "line 17 lacks ref_logprob"),
        ("a.jsonl", lines([RAGGED[0], RAGGED[1] | {"mask": [0]}]), "line 2 has mask"),
        ("a.jsonl", lines([{"logprob": [-1, -2], "ref_logprob": [-1]}]), "row 0 has 1 values"),
        ("a.json", '{"logprob": [-1], "logprob": [-2], "ref_logprob": [-1]}', "appears twice"),
        ("a.jsonl", lines([{"logprob": [[-1, -2], None], "ref_logprob": -1}]), "is not a list"),
        ("a.csv", "logprob;ref_logprob\n[-1,5];[-2,5]\n", "or be a decimal mark"),
        ("a.jsonl", lines([{"logprob": [[-1], [-2]], "ref_logprob": [[-1], [-3]]}]), "last axis"),
        ("a.json", json.dumps(LISTS | {"mask": (0.5 * MASK).tolist()}), "0 or 1"),
        ("a.json", json.dumps(LISTS | {"approxkl_format": 2}), "later approxkl"),
        ("a.json", "[" * 100_000, "damaged"),
        ("a.xlsx", "PK", "format is unknown"),
    ],
    ids=lambda value: value[:25],
)
def test_an_unusable_file_exits_with_2_and_names_the_cause(cli, name, text, cause):
    Path(name).write_text(text)
    status, output, error = cli("audit", name)
    assert (status, output) == (2, "") and name in error and cause in error


VOCABULARY = np.log(np.random.default_rng(0).dirichlet(np.ones(30), 40))
OTHER_AXES = {
    "token's id": [[None, 5, None], *([q, 7 + i, None] for i, q in enumerate(Q[MASK].tolist()))],
    "top log-probs": np.sort(VOCABULARY)[:, :-6:-1].tolist(),
    "whole vocabulary": VOCABULARY.tolist(),
}


@pytest.mark.parametrize("what", OTHER_AXES)
def test_an_axis_that_is_not_the_tokens_is_refused(cli, what):
    one = dict.fromkeys(["logprob", "ref_logprob"], OTHER_AXES[what])
    Path("one.json").write_text(json.dumps(one))
    Path("lines.jsonl").write_text(lines([one, one]))
    np.savez("one.npz", **{name: np.array(rows, float) for name, rows in one.items()})
    Path("many.json").write_text(json.dumps({name: [rows] * 2 for name, rows in one.items()}))
    pd.DataFrame([one, one]).to_csv("many.csv")
    pd.DataFrame([one, one]).to_parquet("many.parquet")
    for path in Path().iterdir():
        status, _, error = cli("audit", path)
        assert status == 2 and ("several values" if path.stem == "many" else what) in error


WORDS = pd.DataFrame({"text": "a", "logprob": Q[MASK], "ref_logprob": P[MASK]})
SUMS = f"{Q[MASK].sum():.2f},{P[MASK].sum():.2f}\n"
MEANS = f"{Q[MASK].mean():.2f},{P[MASK].mean():.2f}\n"


@pytest.mark.parametrize(
    "end",
    [
        f"Total,{SUMS}",
        f"Summe,{SUMS}",
        f",,\n,{SUMS}",
        f"Total,{SUMS}Average:,{MEANS}",
        f"Total,,{P[MASK].sum()}\n",
    ],
)
def test_a_closing_sum_or_mean_is_no_token(cli, end):
    Path("a.csv").write_text(WORDS.to_csv(index=False) + end)
    assert_allclose(akl.read_rollouts("a.csv").logprob, Q[MASK], rtol=1e-12)
    assert "with the sum or mean" in cli("audit", "a.csv")[1]


def test_a_last_token_may_be_spelled_total_but_a_subtotal_is_refused(cli):
    Path("a.csv").write_text(WORDS.to_csv(index=False) + "Total,-1.5,-2.5\n")
    assert akl.read_rollouts("a.csv").logprob.size == MASK.sum() + 1
    Path("a.csv").write_text(WORDS.to_csv(index=False) + "Total,-150,-250\n")
    assert "not their sum" in cli("audit", "a.csv")[2]


def test_half_of_an_emoji_is_spelled_out_in_every_output(cli, monkeypatch):
    draw_nothing(monkeypatch)
    spiked = P[MASK].copy()
    spiked[0] = Q[MASK][0] + 30
    sides = {"logprob": [Q[MASK].tolist()], "ref_logprob": [spiked.tolist()]}
    labels = {"text": [["\ud83d"] * MASK.sum()], "sequence": ["\ud83e"], "\ud83f my_mask": 1}
    Path("a.json").write_text(json.dumps(sides | labels))
    status, printed, error = cli("audit", "a.json", "--out", "out")
    assert status == 0, error
    written = Path("out/audit/manifest.json").read_text("utf-8")
    assert all(f"ud83{end}" in text for end in "def" for text in (printed, written))


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("samples =\u00a0100", "no-break space"),
        ("samples\u00a0= 100", "no-break space"),
        ("title = “a”", "left double quotation mark"),
        ("seed = −1", "minus sign"),
    ],
)
def test_a_character_that_only_looks_like_toml_is_named(cli, line, name):
    Path("a.toml").write_text(f"# café\n{line}\n", "utf-8", newline="\r\n")
    status, _, error = cli("run", "a.toml")
    assert status == 2 and "line 2" in error and name in " ".join(error.split())


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_pickled_code_never_runs(cli):
    np.savez("a.npz", logprob=np.array([Trap()]), ref_logprob=P)
    assert "pickled" in cli("audit", "a.npz")[2]
    save_torch("a.pt", lambda _: {"logprob": Trap()})
    Path("b.pt").write_bytes(pickle.dumps(Trap()))
    assert [cli("audit", name)[0] for name in ("a.pt", "b.pt")] == [2, 2]
    assert not Path("ran").exists()


def test_sizes_past_the_limits_are_refused_before_they_are_read(cli, monkeypatch):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"shape": (10**6, 10**6), "fortran_order": False, "descr": "<f4"}
    )
    with zipfile.ZipFile("a.npz", "w") as archive:
        for name in ("logprob.npy", "ref_logprob.npy"):
            archive.writestr(name, header.getvalue())
    with open("a.csv", "wb") as sparse:
        sparse.truncate(2 * 10**9)
    assert all("past the limit" in cli("audit", name)[2] for name in ("a.npz", "a.csv"))
    monkeypatch.setattr(columns, "MAX_POSITIONS", MASK.sum())
    Path("a.jsonl").write_text(lines(RAGGED))
    assert "padded to its longest sequence" in cli("audit", "a.jsonl")[2]
