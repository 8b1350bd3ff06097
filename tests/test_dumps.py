"""Dumps as trainers write them, each made here from one sample, give that sample's arrays."""

import gzip
import json
import os
import subprocess
import sys
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from test_reading import ARRAYS, CSV, GROUP, MASK, RAGGED, ROW, TOKENS, P, Q, draw_nothing, lines

import approxkl as akl
from approxkl.io import delimited, formats

pytestmark = pytest.mark.usefixtures("cli")  # so that every test is in an empty folder

K1 = (Q - P)[MASK].mean()
LENGTHS = MASK.sum(axis=1)
SEQUENCES = pd.DataFrame(RAGGED)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_holds(rollouts, mask=MASK):
    assert_allclose(rollouts.logprob[rollouts.mask], Q[mask], rtol=1e-12)
    assert_allclose(rollouts.ref_logprob[rollouts.mask], P[mask], rtol=1e-12)
    assert_array_equal(rollouts.mask.sum(axis=1), mask.sum(axis=1))


def report(cli, *arguments):
    status, output, error = cli("audit", *arguments, "--json")
    assert status == 0, error
    return json.loads(output)


def same_groups(first, second):
    return (np.equal.outer(first, first) == np.equal.outer(second, second)).all()


def prompts(width):
    """Left-padded ids, of which the longest has four."""
    rows = [[7 + group] * (1 + group % 4) for group in GROUP]
    return np.array([[99] * (width - len(row)) + row for row in rows])


def test_trl_multiplies_its_masks_and_groups_by_prompt(cli):
    order, tools = np.random.default_rng(0).permutation(len(Q)), np.arange(Q.shape[1]) % 5 != 1
    arrays = {"per_token_logps": np.where(tools, Q, -30), "ref_per_token_logps": P}
    arrays |= {"completion_mask": MASK * 1, "tool_mask": np.tile(tools, (len(Q), 1))}
    arrays |= {"prompt_ids": prompts(4)[order], "prompt_mask": prompts(4)[order] != 99}
    np.savez("a.npz", **arrays)
    assert_holds(rollouts := akl.read_rollouts("a.npz", group_size=2), MASK & tools)
    assert same_groups(rollouts.groups, GROUP[order])
    [note] = report(cli, "a.npz", "--group-size", 2)["notes"]
    assert "--group-size 2 disagrees with prompt_ids" in note
    assert "no use is made of tool_mask" in cli("audit", "a.npz", "--mask", "completion_mask")[1]


def test_a_group_size_overrides_labels_and_says_if_they_disagree(cli):
    np.savez("a.npz", **ARRAYS | {"group": np.arange(len(Q)) % 8})
    assert_array_equal(akl.read_rollouts("a.npz", group_size=2).groups, GROUP)
    assert "disagrees with group" in report(cli, "a.npz", "--group-size", 2)["notes"][0]
    np.savez("a.npz", **ARRAYS)
    assert report(cli, "a.npz", "--group-size", 4)["notes"] == []


def test_a_group_size_that_splits_prompts_is_not_taken_in_silence(cli):
    np.savez("a.npz", **ARRAYS)
    assert "too small" in report(cli, "a.npz", "--group-size", 1)["notes"][0]
    np.savez("a.npz", logprob=Q, ref_logprob=P, mask=MASK, prompt_ids=prompts(4))
    assert same_groups(akl.read_rollouts("a.npz", group_size=1).groups, GROUP)


def test_a_mask_that_is_unused_or_may_cover_the_prompt_is_mentioned(cli):
    mine = MASK & (np.arange(Q.shape[1]) != 3)
    np.savez("a.npz", logprob=Q, ref_logprob=P, attention_mask=MASK, my_mask=mine)
    covers, unused = report(cli, "a.npz")["notes"]
    assert "may cover the prompt" in covers and "--mask 'attention_mask*my_mask'" in unused
    assert_holds(akl.read_rollouts("a.npz", mask="attention_mask*my_mask"), mine)


def test_verl_has_jagged_tensors_and_objects_for_ids(cli, torch):
    def jagged(values):
        rows = [torch.tensor(row[kept]) for row, kept in zip(values, MASK, strict=True)]
        return torch.nested.nested_tensor(rows, layout=torch.jagged)

    batch = {"old_log_probs": jagged(Q), "ref_log_prob": jagged(P), "response_mask": jagged(MASK)}
    extras = {"uid": np.array([f"id{g}" for g in GROUP], object), "exact_kl": Path("unloadable")}
    torch.save({"batch": batch, "non_tensor_batch": extras}, "a.pt")
    assert_holds(rollouts := akl.read_rollouts("a.pt"))
    assert same_groups(rollouts.groups, GROUP)
    assert "exact_kl is not used: it holds pickled" in report(cli, "a.pt")["notes"][0]


def test_jagged_tensors_are_read_in_a_fresh_process(torch):
    """There, torch comes to allow one of their classes only in the midst of loading."""
    rows = [torch.tensor([-1.0, -2.0]), torch.tensor([-3.0])]
    q, p = (torch.nested.nested_tensor(rows, layout=torch.jagged) for _ in range(2))
    torch.save({"logprob": q, "ref_logprob": p}, "a.pt")
    code = "import approxkl as akl; print(akl.read_rollouts('a.pt').logprob.sum())"
    environment = os.environ | {"PYTHONHASHSEED": "3"}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=environment)) == -6


@pytest.mark.parametrize(
    "document",
    [
        ARRAYS | {"logprob": np.asfortranarray(Q).astype(">f8"), "step": np.int64(3)},
        ARRAYS | {"group": np.array([f"id{group}" for group in GROUP]), "empty": np.zeros(0)},
        [{name: np.array(value) for name, value in one.items()} for one in RAGGED],
        {
            name: [list(np.ravel(one[name])) for one in RAGGED]
            for name in ("logprob", "ref_logprob")
        },
        {name: SEQUENCES[name].map(np.array).to_numpy() for name in ("logprob", "ref_logprob")},
        ARRAYS | {"metrics": defaultdict(list, loss=[1.0]), "window": deque([1.0, 2.0], 5)},
        defaultdict(list, ARRAYS),
    ],
)
def test_torch_may_save_numpy_arrays_and_other_containers(torch, document):
    torch.save(document, "a.pt")
    assert_holds(akl.read_rollouts("a.pt"))


class Rows(list):
    pass


@pytest.mark.parametrize(
    ("extra", "options", "cause"),
    [
        ({}, {"pickle_protocol": 4}, "protocol 4, which torch cannot load safely"),
        ({}, {"pickle_protocol": 5, "_use_new_zipfile_serialization": False}, "protocol 5"),
        ({"rows": Rows([1, 2])}, {}, "torch cannot load it safely"),
    ],
)
def test_a_whole_file_that_torch_cannot_load_safely_is_not_called_damaged(
    cli, torch, extra, options, cause
):
    torch.save(
        {"logprob": torch.tensor(Q), "ref_logprob": torch.tensor(P)} | extra, "a.pt", **options
    )
    status, _, error = cli("audit", "a.pt")
    assert status == 2 and cause in error and "damaged" not in error and "weights_only" not in error


def test_parquet_may_hold_tensors_of_a_fixed_shape():
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write(*shape):
        sides = {"logprob": Q, "ref_logprob": P, "mask": MASK * 1}
        tensor = pa.FixedShapeTensorArray.from_numpy_ndarray
        columns = {name: tensor(side.reshape(len(Q), *shape)) for name, side in sides.items()}
        parquet.write_table(pa.table(columns), "a.parquet")

    for shape in [(-1,), (1, -1), (-1, 1)]:
        write(*shape)
        assert_holds(akl.read_rollouts("a.parquet"))
    write(-1, 2)
    with pytest.raises(ValueError, match="several values for each token"):
        akl.read_rollouts("a.parquet")


def test_the_sampled_policy_comes_before_the_updated_one(cli):
    np.savez("a.npz", log_prob=2 * Q, old_log_prob=Q, ref_log_prob=P, response_mask=MASK)
    assert_holds(akl.read_rollouts("a.npz"))
    np.savez("sb3.npz", log_prob=P[MASK], old_log_prob=Q[MASK])
    found = report(cli, "sb3.npz")
    assert found["estimates"]["k1"]["value"] == approx(K1) and "no reference" in found["notes"][0]


def test_nemo_has_a_batch_of_one_on_each_line_and_a_mask_for_each_sequence(tmp_path):
    is_kept = np.arange(len(Q)) % 3 != 0
    fields = {"prev_logprobs": Q, "reference_policy_logprobs": P, "token_loss_mask": MASK * 1}
    fields["sample_loss_mask"] = is_kept * 1.0
    records = [{k: v[i : i + 1].tolist() for k, v in fields.items()} for i in range(len(Q))]
    (tmp_path / "a.jsonl").write_text(lines(one | {"idx": 0} for one in records))
    assert_holds(akl.read_rollouts(tmp_path / "a.jsonl"), MASK & is_kept[:, None])


def test_slime_has_two_lists_of_records_and_a_teacher(tmp_path, torch):
    samples = [
        {"log_probs": torch.tensor(q[m]), "teacher_log_probs": torch.tensor(p[m])}
        | {"loss_masks": [1] * int(m.sum()), "tokens": [5] * int(m.sum() + 3)}
        for q, p, m in zip(Q, P, MASK, strict=True)
    ]
    shards = [{"rank": 0, "sample_indices": [0, 1]}]
    torch.save({"format_version": 2, "dp_shards": shards, "samples": samples}, tmp_path / "a.pt")
    assert_holds(akl.read_rollouts(tmp_path / "a.pt"))


@pytest.mark.parametrize("ends", ["numbers", "positions", None])
def test_open_instruct_has_packs_and_a_mask_that_is_one_longer(cli, ends):
    def packed(values, prompt):  # each sequence has three tokens of prompt, and a pack has two
        return np.hstack([np.full((len(Q), 3), prompt), values]).reshape(len(Q) // 2, -1)

    numbers = packed(MASK * np.arange(1, len(Q) + 1)[:, None], 0)
    arrays = {"new_logprobs": packed(Q, -7)[:, 1:], "ref_logprobs": packed(P, -1)[:, 1:]}
    arrays |= {"response_masks": numbers if ends == "numbers" else numbers > 0}
    arrays |= {"vllm_logprobs": packed(Q, np.nan)}
    if ends == "positions":
        arrays["position_ids"] = np.tile(np.arange(Q.shape[1] + 3), (len(numbers), 2))
    np.savez("a.npz", **arrays)
    found = report(cli, "a.npz")
    assert found["estimates"]["k1"]["value"] == approx(K1) and found["gap"]["k3"]["value"] == 0
    if ends:
        assert_holds(akl.read_rollouts("a.npz"))
    else:
        assert found["sequences"] == len(numbers) and "may be a pack" in found["notes"][-1]


SAVED = {
    "a.jsonl.gz": lambda path: SEQUENCES.to_json(path, orient="records", lines=True),
    "a.CSV.GZ": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    **{
        f"{orient}.json": lambda path, orient=orient: SEQUENCES.to_json(path, orient=orient)
        for orient in ("split", "index", "table")
    },
    "struct.parquet": lambda path: pd.DataFrame({"batch": RAGGED}).to_parquet(path),
    "lists.csv": SEQUENCES.to_csv,
    "arrays.csv": SEQUENCES.map(np.array).to_csv,
    "R.tsv": lambda path: (TOKENS.set_axis(TOKENS.index + 1)).to_csv(
        path, sep="\t", index_label=False
    ),
    "total.csv": lambda path: (
        TOKENS.assign(word=np.where(ROW % 2, "total", "a")).set_index("word").to_csv(path)
    ),
    "hex.csv": lambda path: TOKENS.assign(sequence=[f"{99 - r:x}e3" for r in ROW]).to_csv(path),
    "falling.csv": lambda path: TOKENS.assign(sequence=99 - ROW).drop(columns="group").to_csv(path),
    "underscores.csv": lambda path: (
        TOKENS.assign(sequence=[f"{r // 2}" + ("_11", "1_1")[r % 2] for r in ROW])
        .drop(columns="position")
        .to_csv(path)
    ),
    "decimals.csv": lambda path: TOKENS.assign(
        sequence=[f"{r // 2}.1" + "0" * (r % 2) for r in ROW]
    ).to_csv(path),
    "ref first.jsonl": lambda path: path.write_text(
        lines({"ref": {"logprob": r["ref_logprob"]}, "log_probs": r["logprob"]} for r in RAGGED)
    ),
    "teacher.jsonl": lambda path: path.write_text(
        lines(
            {"teacher": {"logprob": r["ref_logprob"]}, "actor": {"log_probs": r["logprob"]}}
            for r in RAGGED
        )
    ),
    "scalars.csv": SEQUENCES.map(lambda row: list(np.ravel(row))).drop(columns="group").to_csv,
    "long cell.csv": lambda path: SEQUENCES.assign(note="a " * 70_000).to_csv(path),
    "decimal commas in lists.csv": lambda path: path.write_text(
        SEQUENCES.to_csv(sep=";").replace(", ", " ").replace(".", ",")
    ),
    "compact lists.csv": lambda path: path.write_text(SEQUENCES.to_csv().replace(", ", ",")),
    "savetxt.txt": lambda path: np.savetxt(path, TOKENS, header=" ".join(TOKENS)),
    "savetxt with commas above.csv": lambda path: np.savetxt(path, TOKENS, header=",".join(TOKENS)),
    "aligned.txt": lambda path: path.write_text(TOKENS.to_string(index=False)),
    "R.txt": lambda path: TOKENS.set_axis(TOKENS.index + 1).to_csv(
        path, sep=" ", index_label=False
    ),
    "batches of one.parquet": SEQUENCES.drop(columns="group").map(lambda row: [row]).to_parquet,
    "batches of one.csv": SEQUENCES.drop(columns="group").map(lambda row: [row]).to_csv,
    "batches of one.npz": lambda path: np.savez(path, logprob=Q[:, None], ref_logprob=P, mask=MASK),
    "step.npz": lambda path: np.savez(path, **ARRAYS, step=[3]),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_common_tools_save_them(tmp_path, name):
    SAVED[name](tmp_path / name)
    assert_holds(akl.read_rollouts(tmp_path / name))


@pytest.mark.parametrize("odd_line", ["", "\n", CSV.splitlines(True)[0]])
def test_both_csv_parsers_read_each_row_once(tmp_path, monkeypatch, odd_line):
    monkeypatch.setattr(delimited, "_BLOCK", 50)
    rows = CSV.splitlines(True)
    (tmp_path / "a.csv").write_text("".join([*rows[:130], odd_line, *rows[130:]]))
    assert_holds(akl.read_rollouts(tmp_path / "a.csv"))
    (tmp_path / "a.csv").write_text("".join([*rows[:130], "1,2,3\n", *rows[130:]]))
    with pytest.raises(ValueError, match="line 131 has 3 cells"):
        akl.read_rollouts(tmp_path / "a.csv")


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    "quotes", [{3: '"', 71: '"'}, {3: '"', 4: '"'}, {3: '"', 9: '."'}, {3: '"', 9: '")'}, {3: '"'}]
)
def test_a_stray_quote_swallows_no_rows(delimiter, place, quotes):
    def line(token, *numbers):
        return delimiter.join([*numbers[:place], token, *numbers[place:]]) + "\n"

    rows = [line(quotes.get(row, "a"), "-1.5", "-2.5") for row in range(120)]
    Path("a.csv").write_text(line("token", "logprob", "ref_logprob") + "".join(rows))
    with pytest.raises(ValueError, match=r"line 5 .* not quoted"):
        akl.read_rollouts("a.csv")


def test_quoted_text_may_have_lines_with_commas_and_a_leading_space_stays():
    prompt = "Sum these:\n1,2,3,4\n5,6,7,8\n"
    TOKENS.drop(columns="group").assign(prompt=prompt).to_csv("a.csv", index=False)
    assert_holds(akl.read_rollouts("a.csv"))
    Path("a.csv").write_text("logprob,ref_logprob,token\n-1,-2, a\n-1,-2,007\n")
    assert akl.read_rollouts("a.csv").tokens.tolist() == [" a", "007"]


@pytest.mark.parametrize(
    "extra",
    [
        {"uid": np.array([None] * len(Q))},
        {"prompt": np.arange(3)},
        {"prompt_id": np.full(len(Q), np.nan)},
        {"exact_kl": np.zeros((*Q.shape, 2))},
        {"rollout_log_probs": np.full(Q.shape, "none yet")},
        {"step": np.array("first")},
        {"position_ids": np.zeros((3, *Q.shape))},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_an_optional_field_that_cannot_be_read_gets_a_note(cli, extra):
    np.savez("a.npz", logprob=Q, ref_logprob=P, mask=MASK, **extra)
    found, [name] = report(cli, "a.npz"), extra
    assert found["estimates"]["k1"]["value"] == approx(K1) and name not in found["fields"].values()
    assert found["notes"][0].startswith(f"{name} is not used")
    assert cli("audit", "a.npz", "--group", "uid" if name == "uid" else "prompt_id")[0] == 2


def test_an_optional_field_may_come_and_go_among_records(cli):
    records = [one | {"exact_kl": one["logprob"]} for one in RAGGED[:9]]
    Path("a.jsonl").write_text(lines(records + [one | {"text": "a"} for one in RAGGED[9:]]))
    assert_holds(akl.read_rollouts("a.jsonl"))
    assert len(report(cli, "a.jsonl")["notes"]) == 2


def test_a_list_with_an_ellipsis_and_a_gzip_past_the_limit_are_refused(cli, monkeypatch):
    Path("a.csv").write_text("logprob,ref_logprob\n[-1 ... -2],[-1 ... -2]\n")
    assert "Parquet" in cli("audit", "a.csv")[2]
    monkeypatch.setitem(formats.FORMATS, ".csv", (None, 10**6))
    Path("a.csv.gz").write_bytes(gzip.compress(bytes(10**7)))
    assert "past the limit" in cli("audit", "a.csv.gz")[2]


def test_the_reference_may_be_in_a_second_file(cli):
    tokens = np.random.default_rng(0).integers(100, size=Q.shape)
    np.savez("q.npz", logprob=Q, mask=MASK, tokens=tokens)
    np.savez("p.npz", logprob=P, tokens=tokens * MASK)
    assert_holds(akl.read_rollouts("q.npz", reference_file="p.npz"))
    found = report(cli, "q.npz", "--reference-file", "p.npz")
    assert found["fields"]["reference"] == "logprob in p.npz" and not found["notes"]
    np.savez("p.npz", mine=P)
    assert (
        "unchecked" in cli("audit", "q.npz", "--reference-file", "p.npz", "--reference", "mine")[1]
    )
    np.savez("p.npz", **{"ref.logprob": P})
    with pytest.raises(ValueError, match="no field 'mine'"):
        akl.read_rollouts("q.npz", reference_file="p.npz", reference="mine")
    tokens[2, 0] += 1
    for other, cause in [({"tokens": tokens}, "in row 2"), ({"logprob": P[:, 1:]}, "same tokens")]:
        np.savez("p.npz", **{"logprob": P} | other)
        status, _, error = cli("audit", "q.npz", "--reference-file", "p.npz")
        assert status == 2 and cause in error


@pytest.mark.parametrize("beside", [{}, {"throughput": 3.5}])
def test_tokens_that_cover_only_some_log_probs_must_still_agree(cli, beside):
    def write(name, side, tokens):
        request = {"generated_tokens": tokens.tolist(), "logprobs": side[MASK].tolist()}
        Path(name).write_text(json.dumps({"0": request} | beside))

    tokens = np.arange(128)
    write("q.json", Q, tokens), write("p.json", P, tokens)
    found = report(cli, "q.json", "--reference-file", "p.json")
    assert found["estimates"]["k1"]["value"] == approx(K1) and "unchecked" not in str(found)
    write("p.json", P, tokens + (tokens >= 69))
    status, _, error = cli("audit", "q.json", "--reference-file", "p.json")
    assert status == 2 and "generated_tokens differs" in error and "position 69" in error


def test_a_second_table_of_tokens_must_have_the_same_order(cli):
    TOKENS.drop(columns="ref_logprob").to_csv("q.csv")
    TOKENS.drop(columns="logprob").to_csv("p.csv")
    assert_holds(akl.read_rollouts("q.csv", reference_file="p.csv"))
    TOKENS.drop(columns="logprob").assign(sequence=ROW.max() - ROW).to_csv("p.csv")
    assert "another order" in cli("audit", "q.csv", "--reference-file", "p.csv")[2]


@pytest.mark.parametrize(
    "pattern",
    [
        "step_{}_mb{}_rank{}",
        "rank{2}/global_step{0}/mb{1}",
        "d{}-microbatch{}-rank{}",
        "x_part{1}_gpu{2}_{0}",
    ],
)
@pytest.mark.parametrize("steps", [[7], [9, 10]])
def test_the_files_of_a_step_are_pooled_by_prompt(cli, pattern, steps):
    for step in steps:
        for part in range(4):  # each has its own widths, and half of each prompt's rows
            rows, width = np.s_[part::4], LENGTHS[part::4].max()
            path = Path("run", pattern.format(step, *divmod(part, 2)) + ".npz")
            path.parent.mkdir(parents=True, exist_ok=True)
            sides = {
                name: ARRAYS[name][rows, :width] for name in ("logprob", "ref_logprob", "mask")
            }
            inside = {"step": step} if pattern.startswith("x") else {}
            np.savez(path, **sides, prompt_ids=prompts(4 + part)[rows], **inside)
    whole, found = akl.estimate(Q, P, mask=MASK, groups=GROUP), report(cli, "run")["steps"]
    assert len(found) == len(steps) and (len(steps) == 1 or [s["step"] for s in found] == steps)
    for step in found:
        assert step["recommended"]["interval"] == approx(whole.interval)


def test_no_file_is_passed_over_in_silence(cli, monkeypatch):
    draw_nothing(monkeypatch)
    for step in (1, 2):
        Path(f"run/step_{step}").mkdir(parents=True)
        np.savez(f"run/step_{step}/a_rank0.npz", **ARRAYS)
    others = {"step_2/manifest.json": "{}", "config.json": "[1]", "log.csv": "loss\n1", "a.md": ""}
    others |= {"metrics.csv": "step,log_prob\n1,-2", "b.json": '{"logprob": 1, "ref_logprob": 0}'}
    others |= {"answers.csv": 'question,answer\nWhy?,"The logprob is ""low"", or so"\n'}
    for name, text in (others | {".hidden.json": ""}).items():
        Path("run", name).write_text(text)
    found, printed = report(cli, "run", "--out", "run/report"), cli("audit", "run")[1]
    assert [one["step"] for one in found["steps"]] == [1, 2]
    assert set(found["passed_over"]) == {f"run/{name}" for name in (*others, ".hidden.json")}
    assert "2 steps from 2 files" in printed and "run/config.json" in printed
    assert cli("audit", "run/config.json")[0] == 2
    np.savez("run/step_2/a_rank1.npz", logprob=Q, ref_logprob=P)
    assert "differ in their field for the mask" in cli("audit", "run")[2]


def test_shards_of_different_types_are_joined_without_loss(cli):
    save(
        "run/rank0.npz", **ARRAYS | {"logprob": np.full(Q.shape, -1), "ref_logprob": P.astype("f4")}
    )
    save("run/rank1.npz", **ARRAYS | {"group": np.array([f"id{group}" for group in GROUP])})
    [found] = report(cli, "run")["steps"]
    expected = (K1 + (-1 - P.astype("f4").astype(float))[MASK].mean()) / 2
    assert found["estimates"]["k1"]["value"] == approx(expected, rel=1e-12)


def test_progress_counts_each_byte_once(tmp_path, monkeypatch):
    from approxkl.io.reading import Choices, read_whole

    monkeypatch.setattr(delimited, "_BLOCK", 5000)
    table = pd.DataFrame(-np.random.default_rng(0).random((50_000, 2)))
    table.to_csv(path := tmp_path / "a.csv", header=["logprob", "ref_logprob"])
    read_whole(path, Choices(advance=(steps := []).append))
    assert sum(steps) == path.stat().st_size and sum(step > 0 for step in steps) > 4


def save(path, **arrays):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)


def k1_by_row(found):
    return [step["estimates"]["k1"]["value"] for step in found["steps"]]


@pytest.mark.parametrize("has_field", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ("eval/step_{}", "train/step_{}"),
        ("step_{}_eval", "step_{}_train"),
        ("step_{}_beta0.01", "step_{}_beta0.1"),
    ],
)
def test_two_runs_that_share_their_steps_are_never_pooled(cli, names, has_field):
    for step in (1, 2):
        for shift, name in enumerate(names):
            inside = {"ref_logprob": P - shift} | ({"step": step} if has_field else {})
            save(f"run/{name.format(step)}.npz", **ARRAYS | inside)
    found = report(cli, "run")
    assert sorted(k1_by_row(found)) == approx([K1, K1, K1 + 1, K1 + 1])
    assert all(name.format(1) in found["notes"][0] for name in names)


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("step_1_seed1.npz step_1_seed2.npz step_2_seed1.npz", [1, 1, 2]),
        ("step_1_0.npz step_1_1.npz step_2_0.npz", [1, 1, 2]),
        ("seed1/step_10.npz seed2/step_10.npz", [10, 10]),
        ("seed1/step_10.npz seed1/step_20.npz seed2/step_10.npz", [10, 20, 10]),
        ("step_10/seed1.npz step_10/seed2.npz", [10, 10]),
        ("lora_rank8/step_5.npz lora_rank16/step_5.npz", [5, 5]),
        ("step_5.npz step_5_rank1.npz step_5.NPZ", [5, 5, 5]),
        ("step_10.npz step_20.npz final.npz", [10, 20, 21]),
        ("step_5_iter_0.npz step_6_iter_0.npz", [5, 6]),
        ("step3_rlhf/dumps/7.npz step3_rlhf/dumps/9.npz", [7, 9]),
        ("steps1000_batch_2.npz steps1000_batch_4.npz", [2, 4]),
    ],
)
def test_files_that_are_no_shards_keep_their_own_rows_and_steps(cli, names, steps):
    for shift, name in enumerate(names.split()):
        save("a.npz", **ARRAYS | {"ref_logprob": P - shift})
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("a.npz").rename(Path("run", name))
    found = report(cli, "run")
    rows = sorted(zip(k1_by_row(found), found["steps"], strict=True), key=lambda row: row[0])
    assert [k1 for k1, _ in rows] == approx(K1 + np.arange(len(steps)))
    assert [row["step"] for _, row in rows] == steps


@pytest.mark.parametrize("inside", [{}, {"step": 7}])
def test_numbered_settings_are_not_pooled(cli, inside):
    for beta in (1, 2):
        TOKENS.assign(ref_logprob=P[MASK] - beta, **inside).to_csv(f"beta_{beta}.csv")
    found = report(cli, "beta_1.csv", "beta_2.csv")
    assert k1_by_row(found) == approx([K1 + 1, K1 + 2]) and "beta_2.csv" in found["notes"][0]


def test_padding_is_found_in_small_batches_of_their_own_widths(cli):
    for start in range(0, len(Q), 2):
        rows = np.s_[start : start + 2, : LENGTHS[start : start + 2].max() + start]
        q, p = (np.pad(side * MASK, ((0, 0), (0, len(Q))))[rows] for side in (Q, P))
        save(f"run/step_1_mb{start}.npz", logprob=q, ref_logprob=p)
    assert k1_by_row(report(cli, "run")) == approx([K1])


def test_a_step_or_a_micro_batch_without_tokens_is_passed_over(cli):
    save("run/step_1_mb0.npz", **ARRAYS)
    save("run/step_1_mb1.npz", **{name: array[:0] for name, array in ARRAYS.items()})
    save("run/step_2_mb0.npz", **ARRAYS | {"mask": 0 * MASK})
    found = report(cli, "run")
    assert k1_by_row(found) == approx([K1])
    assert set(found["passed_over"]) == {"run/step_1_mb1.npz", "run/step_2_mb0.npz"}
    assert cli("audit", "run/step_2_mb0.npz")[0] == 2


def test_the_second_file_may_hold_the_mask_and_the_prompts(cli):
    np.savez("q.npz", logprob=Q, ref_logprob=2 * P, exact_kl=np.ones(Q.shape))
    np.savez("p.npz", logprob=P, mask=MASK, group=GROUP)
    assert_holds(rollouts := akl.read_rollouts("q.npz", reference_file="p.npz"))
    assert same_groups(rollouts.groups, GROUP)
    assert rollouts.exact_kl is None  # it was against the other reference


def test_shuffled_rows_are_ordered_by_labels_with_leading_zeros(cli):
    table = TOKENS.drop(columns="group").assign(sequence=[f"{row:03}" for row in ROW])
    table.sample(frac=1, random_state=0).to_csv("a.csv")
    assert_holds(akl.read_rollouts("a.csv"))
    table.assign(sequence="s" + table.sequence).sample(frac=1, random_state=0).to_csv("a.csv")
    assert "--group-size is wrong" in report(cli, "a.csv", "--group-size", 2)["notes"][-1]


def test_a_prompt_is_one_group_in_batches_of_different_widths():
    batches = [
        {name: ARRAYS[name][part::2].tolist() for name in ("logprob", "ref_logprob", "mask")}
        | {"prompt_ids": prompts(4 + part)[part::2].tolist()}
        for part in range(2)
    ]
    Path("a.jsonl").write_text(lines(batches))
    assert same_groups(akl.read_rollouts("a.jsonl").groups, np.r_[GROUP[::2], GROUP[1::2]])


def test_positions_that_stand_still_make_no_pack():
    np.savez("a.npz", **ARRAYS, position_ids=np.tile(np.arange(Q.shape[1]) // 2, (len(Q), 1)))
    assert_holds(akl.read_rollouts("a.npz"))


@pytest.mark.parametrize("unscored", [np.nan, -9999])
def test_without_a_reference_a_token_that_the_sampler_lacks_has_no_gap(cli, unscored):
    sampler, scored = Q.copy(), MASK.copy()
    sampler[0, 0], scored[0, 0] = unscored, False
    np.savez("a.npz", rollout_log_probs=sampler, old_log_probs=P, mask=MASK)
    found = report(cli, "a.npz")
    assert found["estimates"]["k1"]["value"] == approx((Q - P)[scored].mean())
    assert found["gap"]["tokens"] == scored.sum() and "1 counted token" in found["notes"][-1]


@pytest.mark.parametrize("name", ["a.npz", "a.json", "a.jsonl", "a.parquet"])
def test_a_field_that_is_none_is_absent(name):
    unset = dict.fromkeys(["old_per_token_logps", "ref_per_token_logps", "tool_mask", "mask"])
    arrays = {"per_token_logps": Q, "ref_log_probs": P, "completion_mask": MASK}
    lists = {key: array.tolist() for key, array in arrays.items()} | unset
    np.savez("a.npz", **arrays, **unset)
    Path("a.json").write_text(json.dumps(lists))
    Path("a.jsonl").write_text(lines(pd.DataFrame(lists).to_dict("records")))
    pd.DataFrame(lists).to_parquet("a.parquet")
    assert_holds(akl.read_rollouts(name))


@pytest.mark.parametrize("other", [np.linspace(0, 1, len(Q)), np.ones((len(Q), 2))])
def test_a_second_mask_that_is_no_mask_fails_only_if_it_is_asked_for(cli, other):
    np.savez("a.npz", **ARRAYS, sample_mask=other)
    assert_holds(akl.read_rollouts("a.npz"))
    assert report(cli, "a.npz")["notes"][0].startswith("sample_mask is not used")
    status, _, error = cli("audit", "a.npz", "--mask", "mask*sample_mask")
    assert status == 2 and "sample_mask" in error.partition("Fields")[0]


@pytest.mark.parametrize("masks", ["mask*kept", "kept*mask"])
def test_masks_multiply_in_either_order(masks):
    np.savez("a.npz", **ARRAYS, kept=(kept := np.arange(len(Q)) % 3 != 0))
    assert_holds(akl.read_rollouts("a.npz", mask=masks), MASK & kept[:, None])


def test_a_file_is_on_policy_only_if_it_says_so_of_the_field_that_is_read():
    def is_on_policy(extra, **choices):
        np.savez("a.npz", **ARRAYS, other=2 * Q, **extra)
        return akl.read_rollouts("a.npz", **choices).on_policy

    said = {"on_policy": True}
    assert is_on_policy(said) and is_on_policy(said | {"sampler_logprob": Q}, policy="other")
    assert not is_on_policy({}) and not is_on_policy({"on_policy": False})
    assert not is_on_policy(said, policy="other")
    assert not is_on_policy(said | {"sampler_logprob": Q[:, 1:]})  # which is set aside
    assert akl.example_rollouts().on_policy  # a recording from before there was a flag
    assert not is_on_policy({"approxkl_format": 1})  # as `watch` saved its dumps then
    np.savez("p.npz", logprob=P, on_policy=True)
    assert is_on_policy(said, reference_file="p.npz")
    assert not is_on_policy({}, reference_file="p.npz")
    TOKENS.assign(on_policy=True).to_csv("a.csv")
    assert akl.read_rollouts("a.csv").on_policy


def test_a_step_is_on_policy_only_if_all_its_rows_and_shards_are(cli, monkeypatch):
    def noting(rollouts):
        flags.append(rollouts.on_policy)
        set_up(rollouts)

    flags, set_up = [], akl.Rollouts.__post_init__
    monkeypatch.setattr(akl.Rollouts, "__post_init__", noting)
    for step, second in enumerate([{"on_policy": True}, {"on_policy": False}, {}]):
        save(f"run/step_{step}_rank0.npz", **ARRAYS, on_policy=True)
        save(f"run/step_{step}_rank1.npz", **ARRAYS, **second)
    TOKENS.assign(step=ROW // 8, on_policy=ROW > 0).to_csv("a.csv")
    report(cli, "run"), report(cli, "a.csv")
    assert flags == [True, False, False, False, True]


def test_each_step_of_a_file_has_its_own_name_and_notes(cli):
    records = [one | {"step": row // 8} for row, one in enumerate(RAGGED)]
    records[0]["group"] = ""
    Path("a.jsonl").write_text(lines(records))
    first, second = report(cli, "a.jsonl")["steps"]
    assert [first["source"], second["source"]] == ["a.jsonl, step 0", "a.jsonl, step 1"]
    assert first["notes"][0].startswith("group is not used") and second["notes"] == []
    assert second["fields"]["group"] == "group"


def test_rows_of_their_own_lengths_may_end_in_sure_tokens():
    rows = [[-1.5] * (3 + row) + [0.0] * (row % 7) for row in range(16)]
    Path("a.jsonl").write_text(lines({"logprob": row, "ref_logprob": row} for row in rows))
    assert akl.read_rollouts("a.jsonl").mask.sum(axis=1).tolist() == list(map(len, rows))


@pytest.mark.parametrize(("unit", "cell"), [("", "[-1 -2]"), ("1", "[-1 -2]"), ("[nats]", "-1.5")])
def test_a_row_of_units_is_blamed_on_its_own_line(unit, cell):
    rows = ["id,logprob,ref_logprob", f"unit,{unit},{unit}", *[f"a,{cell},{cell}"] * 3]
    Path("a.csv").write_text("\n".join(rows))
    with pytest.raises(ValueError, match="logprob at line 2 "):
        akl.read_rollouts("a.csv")
