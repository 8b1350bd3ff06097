"""`watch` on TRL's real trainers. Oracles: TRL's own `kl`, and enumeration over the vocabulary."""

import inspect
import json
import math
import os
import random
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT, exact_upper_end
from pytest import approx
from scipy import stats

import approxkl as akl

pytest.importorskip("trl")
import torch
import trl
from trainer import (
    PROMPTS,
    WORDS,
    count_passes,
    load_model,
    make_tokenizer,
    make_trainer,
    save_model,
    save_vision_model,
)

INTERVAL = ["approxkl/kl", "approxkl/low", "approxkl/high"]
SAMPLED = ["approxkl/k1", "approxkl/k3", "approxkl/mean_ratio"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def own_precision(monkeypatch):
    """transformers 4 hands one trainer's precision to the next, through the environment."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")


def logs_of(history):
    return {log["step"]: log for log in history if "loss" in log}


def watched(trainer, dump=None, **options):
    """Train, and return each log with the rows of its step."""
    akl.watch(trainer, dump=dump, **options)
    trainer.train()
    logs = logs_of(trainer.state.log_history)
    assert max(logs) == trainer.args.max_steps
    return [(log, [row for row in trainer.seen if row["step"] == n]) for n, log in logs.items()]


def joined(rows, name):
    return np.concatenate([row[name] for row in rows])


def groups_of(rows):
    prompts = [row["groups"] for row in rows]
    return np.array(prompts if len(set(prompts)) > 1 else range(len(rows)))


def assert_is_sampled(log, rows):
    q, p, old = ([row[n] for row in rows] for n in ("logprob", "ref_logprob", "sampler_logprob"))
    best = akl.estimate(q, p, sampler_logprob=old, groups=groups_of(rows), on_policy=True)
    q, p, old = map(np.concatenate, (q, p, old))
    d, weight = p - q, np.exp(q - old)
    means = [(weight * one).mean() for one in (-d, np.expm1(d) - d, np.exp(d) - 1)]
    expected = [best.value, *best.interval, *means[:2], 1 + means[2]]
    assert [log[name] for name in INTERVAL + SAMPLED] == approx(expected, rel=1e-3, abs=1e-6)
    assert (log["approxkl/reliable"], log["approxkl/from_logits"]) == (best.reliable, 0)


def assert_is_exact(log, rows, rel=1e-3):
    """The lower end is Student's, for a ratio of sums over prompts."""
    rows = [row for row in rows if row["exact_kl"]]
    group = np.unique(groups_of(rows), return_inverse=True)[1]
    sums, sizes = (np.bincount(group, [f(row["exact_kl"]) for row in rows]) for f in (sum, len))
    kl, count = sums.sum() / sizes.sum(), len(sums)
    error = np.std(sums - kl * sizes, ddof=1) * count**0.5 / sizes.sum()
    reach = stats.t.ppf(0.975, count - 1) * error
    expected = [kl, max(kl - reach, 0), exact_upper_end(sums, sizes)]
    assert [log[name] for name in INTERVAL] == approx(expected, abs=rel * expected[2] + 1e-9)
    assert log["approxkl/reliable"] == log["approxkl/from_logits"] == 1
    assert log.keys() >= {*SAMPLED}


def k1_score(steps):
    """Return how many exact standard errors k1 is from the KL: about 1, for q's own draws."""
    rows = [row for _, some in steps for row in some]
    errors = joined(rows, "logprob") - joined(rows, "ref_logprob") - joined(rows, "exact_kl")
    return abs(errors.sum()) / joined(rows, "k1_variance").sum() ** 0.5


def assert_audit_agrees(cli, folder, history):
    cli("recipes")  # which takes what the trainer printed
    audited = {one["step"]: one for one in json.loads(cli("audit", folder, "--json")[1])["steps"]}
    assert audited.keys() == logs_of(history).keys()
    for step, log in logs_of(history).items():
        best = audited[step]["exact" if log["approxkl/from_logits"] else "recommended"]
        assert [best["value"], *best["interval"]] == approx([log[n] for n in INTERVAL], abs=1e-9)
        rollouts = akl.read_rollouts(Path(folder, f"step_{step}_mb0_rank0.npz"))
        assert rollouts.on_policy == (not log["approxkl/from_logits"])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4},
        {"num_iterations": 2},
        {"temperature": 0.6},
    ],
    ids=["plain", "accumulation", "two iterations", "temperature"],
)
def test_the_policys_own_draws_give_the_kl(cli, model, settings):
    trainer = make_trainer(model, "out", **settings)
    steps = watched(trainer, "dumps")
    for log, rows in steps:
        assert_is_sampled(log, rows)
        is_weighted = getattr(trainer.args, "use_bias_correction_kl", False)
        if "gradient_accumulation_steps" not in settings and (is_weighted or log["step"] == 1):
            assert log["approxkl/k3"] == approx(log["kl"], abs=1e-6)
    assert k1_score(steps[: 2 // trainer.num_iterations]) < 4
    assert_audit_agrees(cli, "dumps", trainer.state.log_history)
    assert cli("audit", "dumps", "--strict")[0] == 0


def test_truncated_draws_bias_k1_but_not_the_log(cli, model):
    trainer = make_trainer(model, "out", top_k=2, drift=0.1, max_steps=4)
    steps = watched(trainer, "dumps")
    assert k1_score(steps) > 4
    for log, rows in steps:
        assert_is_exact(log, rows)
        assert log["approxkl/k3"] == approx(log["kl"], abs=1e-6)
    assert_audit_agrees(cli, "dumps", trainer.state.log_history)


SAMPLERS = {
    "top-p": {"top_p": 0.8},
    "top-p at a temperature": {"top_p": 0.8, "temperature": 0.6},
    "top-p, drawn once for two steps": {"top_p": 0.8, "num_iterations": 2, "max_steps": 2},
    "min-p": {"min_p": 0.3},
    "repetition penalty": {"repetition_penalty": 1.5},
    "greedy": {"generation_kwargs": {"do_sample": False}},
    "another temperature": {"temperature": 0.6, "generation_kwargs": {"temperature": 1.0}},
    "suppressed tokens": {"generation_kwargs": {"suppress_tokens": [2, 3]}},
    "least length": {"generation_kwargs": {"min_new_tokens": 6}},
    "only finished rows": {"mask_truncated_completions": True},
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_any_other_sampler_gets_the_exact_kl(model, tmp_path, name):
    for log, rows in watched(make_trainer(model, tmp_path, **{"max_steps": 1} | SAMPLERS[name])):
        assert_is_exact(log, rows)


def test_a_temperature_that_changes_during_the_run_gets_the_exact_kl(model, tmp_path):
    akl.watch(trainer := make_trainer(model, tmp_path, max_steps=1))
    trainer.temperature = 0.6
    trainer.train()
    assert_is_exact(logs_of(trainer.state.log_history)[1], trainer.seen)


NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
MODELS = {
    "its own min-p": {"generation": {"do_sample": True, "min_p": 0.3}},
    "its own typical-p": {"generation": {"do_sample": True, "typical_p": 0.5}},
    "dropout in a function": {"attention_dropout": 0.1},  # which disable_dropout does not reach
    "positions that padding shifts": {"kind": "gpt2", **NO_DROPOUT},
}


@pytest.mark.parametrize("name", MODELS)
def test_what_the_model_does_to_the_draws_gets_the_exact_kl(tmp_path, name):
    model = save_model(tmp_path / "model", **MODELS[name])
    [step] = watched(make_trainer(model, tmp_path, max_steps=1, disable_dropout=True))
    assert_is_exact(*step)


def test_dropout_is_no_divergence(tmp_path):
    model = save_model(tmp_path / "model", attention_dropout=0.005)
    [(log, _)] = watched(make_trainer(model, tmp_path, drift=0, max_steps=1))
    assert log["kl"] > 1e-5 and [log[name] for name in INTERVAL] == approx([0, 0, 0], abs=1e-9)


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_trls_own_precision_and_batches(model, tmp_path, top_p):
    defaults = {"bf16": True, "per_device_train_batch_size": 8, "num_generations": 8}
    trainer = make_trainer(model, tmp_path, **defaults, top_p=top_p, max_steps=4, logging_steps=4)
    [(log, _)] = watched(trainer)
    assert log["approxkl/from_logits"] == (top_p < 1) and log["approxkl/reliable"]
    assert log["approxkl/low"] < joined(trainer.seen, "exact_kl").mean() < log["approxkl/high"]


def with_adapter(model, is_trained, dropout=0.0):
    """Return the parts of a trainer whose reference is the base model, or its first adapter."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], lora_dropout=dropout, task_type="CAUSAL_LM")
    if not is_trained:
        return {"peft_config": config}
    if not hasattr(trl.trainer.utils, "use_adapter"):
        pytest.skip("this TRL keeps no copy of an adapter")
    config.init_lora_weights, parts = False, {}
    for name in ("model", "initial"):
        torch.manual_seed(0)
        parts[name] = peft.get_peft_model(load_model(model), config)
    return parts


@pytest.mark.parametrize("is_trained", [False, True], ids=["new", "trained"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_an_adapter_is_compared_with_what_it_started_from(model, tmp_path, is_trained, dropout):
    trainer = make_trainer(model, tmp_path, parts=with_adapter(model, is_trained, dropout))
    for log, rows in watched(trainer):
        (assert_is_exact if dropout else assert_is_sampled)(log, rows)
        assert log["approxkl/kl"] > 1e-4


def test_vllms_candidate_sets_do_not_narrow_the_kl(cli, model):
    trainer = make_trainer(model, "out", drift=0.1)
    scoring = inspect.signature(trainer._get_per_token_logps_and_entropies)
    if "sampling_mask" not in scoring.parameters:
        pytest.skip("this TRL scores over the whole vocabulary")

    @torch.no_grad()
    def generate(prompts, **_):
        """Draw four tokens from the top two, and leave the first unscored, as vLLM may."""
        completions, logprobs, candidates = ([[] for _ in prompts] for _ in range(3))
        for row, prompt in enumerate(prompts):
            for position in range(4):
                ids = torch.tensor([prompt + completions[row]], device=trainer.model.device)
                logits, kept = trainer.model(input_ids=ids).logits[0, -1].topk(2)
                drawn = logits.softmax(0).multinomial(1).item()
                completions[row].append(kept[drawn].item())
                logprobs[row].append([logits.log_softmax(0)[drawn].item() if position else None])
                candidates[row].append(kept.tolist())
        return prompts, completions, logprobs, None, candidates

    trainer.use_vllm, trainer._last_loaded_step = True, -1
    trainer.vllm_generation = SimpleNamespace(generate=generate, sync_weights=lambda: None)
    for log, rows in watched(trainer, "dumps"):
        assert_is_exact(log, rows)
    assert_audit_agrees(cli, "dumps", trainer.state.log_history)
    gap = json.loads(cli("audit", "dumps", "--json")[1])["steps"][-1]["gap"]
    assert gap["estimate"]["value"] == approx(0, abs=1e-6)  # so TRL did score within the sets


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.parametrize("reference", ["adapter", "folder", "loaded", "base of the adapter"])
def test_with_beta_0_it_finds_a_reference_or_takes_one(cli, model, kind, reference):
    parts = with_adapter(model, is_trained=False) if "adapter" in reference else None
    trainer = make_trainer(model, "out", parts=parts, kind=kind, beta=0.0)
    given = {"folder": model, "loaded": load_model(model).train()}.get(reference)
    if reference == "base of the adapter":
        given = trainer.model.get_base_model()
    for log, rows in watched(trainer, "dumps", reference=given):
        assert_is_exact(log, rows)
        k1 = (joined(rows, "logprob") - joined(rows, "ref_logprob")).mean()
        assert log["approxkl/k1"] == approx(k1, abs=1e-5) and log["approxkl/kl"] > 1e-4
    assert_audit_agrees(cli, "dumps", trainer.state.log_history)
    assert reference != "loaded" or given.training


def test_an_adapter_of_transformers_own_is_switched_off_too(model, tmp_path):
    policy = load_model(model)
    policy.add_adapter(with_adapter(model, is_trained=False)["peft_config"])
    trainer = make_trainer(model, tmp_path, parts={"model": policy}, beta=0.0)
    for log, rows in watched(trainer):
        assert_is_exact(log, rows)
        assert log["approxkl/kl"] > 1e-4


def test_a_given_reference_comes_before_the_trainers_own(model, tmp_path):
    other = load_model(model)
    other.lm_head.weight.data *= 0.5
    trainer = make_trainer(model, tmp_path, parts={"initial": other}, max_steps=1)
    assert_is_exact(*watched(trainer, reference=other)[0])


def test_rloos_k1_is_the_kl_that_it_logs(model, tmp_path):
    for log, rows in watched(make_trainer(model, tmp_path, kind="RLOO")):
        assert_is_exact(log, rows)
        assert log["approxkl/k1"] == approx(log["kl"], abs=1e-5)


def test_with_no_reference_it_logs_the_update_and_says_so_once(cli, model, caplog):
    trainer = make_trainer(model, "out", beta=0.0, num_iterations=2)
    (first, _), (log, rows) = watched(trainer, "dumps")
    assert caplog.text.count("approxkl has no reference") == 1 and "could not" not in caplog.text
    sides = ([row[name] for row in rows] for name in ("sampler_logprob", "logprob"))
    best = akl.estimate(*sides, groups=groups_of(rows), on_policy=True)
    names = [f"approxkl/update{end}" for end in ("", "_low", "_high", "_reliable")]
    assert [name for name in log if "approxkl" in name] == names
    assert [log[name] for name in names] == approx([best.value, *best.interval, 1], rel=1e-3)
    assert first["approxkl/update"] == approx(0, abs=1e-9) and best.value > 1e-3
    cli("recipes")
    audited = json.loads(cli("audit", "dumps", "--json")[1])["steps"][-1]["recommended"]
    assert audited["value"] == approx(log["approxkl/update"])


@pytest.mark.parametrize("beta", [0.0, 0.04])
def test_an_engines_gap_is_logged_with_its_interval(cli, model, beta):
    settings = {"beta": beta, "max_steps": 1, "per_device_train_batch_size": 128}
    trainer = make_trainer(model, "out", PROMPTS * 4, **settings)
    engine, exact = load_model(model), []

    @torch.no_grad()
    def rollout(prompts, _):
        """Draw from stale weights, and leave each row's last token unscored."""
        found = {"prompt_ids": trainer.processing_class(prompts)["input_ids"]}
        found["completion_ids"], found["logprobs"] = ([[] for _ in prompts] for _ in range(2))
        for prompt, tokens, logprobs in zip(*found.values(), strict=True):
            for position in range(4):
                ids = torch.tensor([prompt + tokens])
                q, p = (
                    one(ids.to(one.device)).logits[0, -1].log_softmax(0).cpu()
                    for one in (engine, trainer.model)
                )
                tokens.append(q.exp().multinomial(1).item())
                logprobs.append(q[tokens[-1]].item() if position < 3 else math.nan)
                exact.extend([float(q.exp() @ (q - p))] * (position < 3))
        return found

    if not hasattr(trainer, "rollout_func") or int(trl.__version__[0]) < 1:
        pytest.skip("this TRL calls a rollout_func only under vLLM")
    trainer.rollout_func = rollout
    [(log, _)] = watched(trainer, "dumps")
    assert 0 < log["approxkl/gap_low"] < np.mean(exact) < log["approxkl/gap_high"]
    assert log["approxkl/gap_reliable"] and ("approxkl/kl" in log) == (beta > 0)
    cli("recipes")
    gap = json.loads(cli("audit", "dumps", "--json")[1])["steps"][0]["gap"]["estimate"]
    names = [f"approxkl/gap{end}" for end in ("", "_low", "_high")]
    assert [gap["value"], *gap["interval"]] == approx([log[name] for name in names])


def test_the_manuals_callback_stops_a_run_that_has_surely_drifted(model, tmp_path):
    page = (ROOT / "docs/training.md").read_text("utf-8")
    [code] = [block for block in re.findall(r"```py\n(.*?)```", page, re.S) if "StopAt" in block]
    trainer = make_trainer(model, tmp_path, drift=0, max_steps=40, learning_rate=0.03, beta=1e-3)
    exec(code, {"trainer": trainer, "akl": akl})
    lows = [log["approxkl/low"] for log in logs_of(trainer.state.log_history).values()]
    assert 1 < len(lows) < 40 and max(lows[:-1]) <= 0.05 < lows[-1]


def test_a_tools_tokens_do_not_count(cli, model):
    trainer = make_trainer(model, "out")
    generate = trainer._generate_and_score_completions

    def with_tool(inputs):
        batch = generate(inputs)
        batch["tool_mask"] = torch.ones_like(batch["completion_mask"])
        batch["tool_mask"][:, 2:4] = 0
        return batch

    trainer._generate_and_score_completions = with_tool
    for log, rows in watched(trainer, "dumps"):
        assert_is_exact(log, rows)
    assert_audit_agrees(cli, "dumps", trainer.state.log_history)


def test_each_row_is_scored_with_its_own_image(tmp_path):
    model, parts = save_vision_model(tmp_path / "model")
    no_new_image = {"max_new_tokens": 6, "suppress_tokens": [len(WORDS)]}
    in_pieces = {"max_completion_length": 2**20, "generation_kwargs": no_new_image}
    trainer = make_trainer(model, tmp_path, parts=parts, **in_pieces, max_steps=1)
    assert_is_exact(*watched(trainer)[0])


def test_a_large_vocabulary_is_scored_a_few_rows_at_a_time(tmp_path):
    model = save_model(tmp_path / "model", vocab_size=2**14)
    ends_early = {"max_completion_length": 2**10, "generation_kwargs": {"max_new_tokens": 3}}
    trainer = make_trainer(model, tmp_path, **ends_early, top_p=0.8, max_steps=1)
    sizes = []
    trainer.ref_model.lm_head.register_forward_hook(lambda *call: sizes.append(call[2].shape))
    assert_is_exact(*watched(trainer)[0])
    assert sizes[-16:] == [(2, 4, 2**14)] * 16


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_one_prompt_gets_an_interval_by_sequence(cli, model, top_p):
    trainer = make_trainer(model, "out", prompts=["a b"] * 8, top_p=top_p)
    for log, rows in watched(trainer, "dumps"):
        (assert_is_exact if top_p < 1 else assert_is_sampled)(log, rows)


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_a_figure_that_is_not_finite_stays_out_of_the_saved_state(model, tmp_path, top_p):
    one_row = {"per_device_train_batch_size": 1, "steps_per_generation": 4}
    trainer = make_trainer(model, tmp_path, **one_row, top_p=top_p)
    for log, _ in watched(trainer):
        ours = {name: value for name, value in log.items() if name.startswith("approxkl/")}
        assert json.loads(json.dumps(ours, allow_nan=False))["approxkl/reliable"] == 0
        assert "approxkl/kl" in log and "approxkl/high" not in log


def test_two_ranks_log_all_their_rows_and_take_logits_together(cli, model):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    shared |= {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, Path(__file__).with_name("trainer.py"), model, "out"]
    subprocess.run(command, env=shared, check=True, timeout=330)
    first, second = (json.loads(Path(f"out/{rank}.json").read_bytes()) for rank in "01")
    logs = logs_of(first["logs"])
    assert list(logs) == [1, 2, 3, 4] and len(first["seen"]) == len(second["seen"]) == 24
    for step, log in logs.items():
        rows = [row for row in first["seen"] + second["seen"] if row["step"] == step]
        (assert_is_exact if step > 2 else assert_is_sampled)(log, rows)
    assert_audit_agrees(cli, "out/dumps", first["logs"])


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_a_log_pools_the_steps_since_the_last_and_each_draw_once(model, tmp_path, top_p):
    pooling = {"max_steps": 4, "logging_steps": 4, "num_iterations": 2}
    [(log, _)] = watched(trainer := make_trainer(model, tmp_path, **pooling, top_p=top_p))
    last_passes = [row for row in trainer.seen if row["step"] in (2, 4)]
    (assert_is_exact if top_p < 1 else assert_is_sampled)(log, last_passes)


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_evaluation_is_logged_apart_and_not_dumped(model, tmp_path, top_p):
    evaluation = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 32}
    trainer = make_trainer(model, tmp_path, **evaluation, top_p=top_p)
    (assert_is_exact if top_p < 1 else assert_is_sampled)(*watched(trainer, tmp_path / "dumps")[1])
    [_, last] = [log for log in trainer.state.log_history if "eval_kl" in log]
    assert last["eval_approxkl/k3"] == approx(last["eval_kl"], abs=1e-6)
    assert last["eval_approxkl/from_logits"] == (top_p < 1)
    assert len(list((tmp_path / "dumps").iterdir())) == 2


def fingerprint(trainer):
    """Train, and return all the state that training leaves, and the count of forward passes."""
    trainer.initial, passes = None, count_passes(trainer)
    trainer.train()
    moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
    weights = torch.cat([one.flatten() for one in (*trainer.model.parameters(), *moments)])
    flags = [one.training for one in trainer.model.modules()]
    flags += [one.requires_grad for one in trainer.model.parameters()]
    draws = [torch.rand(1, device=device).item() for device in ("cpu", trainer.model.device)]
    draws += [np.random.random(), random.random()]  # noqa: NPY002
    return (weights.tolist(), flags, draws), len(passes)


def draw_in_any_mode(module, *_):
    for device in ("cpu", next(module.parameters()).device):
        torch.rand(1, device=device)


@pytest.mark.parametrize(
    "case", ["plain", "dropout", "new adapter", "trained adapter", "adapter at beta 0"]
)
def test_training_is_unchanged(model, tmp_path, case):
    if case == "dropout":
        model = save_model(tmp_path / "model", attention_dropout=0.1)

    def trainer():
        parts = with_adapter(model, "trained" in case, 0.1) if "adapter" in case else None
        torch.manual_seed(0)
        settings = {"num_iterations": 2, "bf16": case != "plain", "beta": 0.04 * ("0" not in case)}
        made = make_trainer(model, tmp_path, parts=parts, **settings)
        if case == "dropout":
            made.model.model.norm.register_forward_hook(draw_in_any_mode)
        return made

    state, passes = fingerprint(trainer())
    akl.watch(second := trainer(), dump=tmp_path / "dumps")
    # Where logits are needed, each of the two steps adds a pass through each model.
    assert fingerprint(second) == (state, passes + (0 if case == "plain" else 4))


@pytest.mark.parametrize("broken", ["disk", "memory"])
def test_training_goes_on_if_we_fail(model, tmp_path, caplog, broken):
    def run_out_of_memory(module, *_):
        if not module.training and trainer.state.global_step == 0:
            raise torch.OutOfMemoryError

    settings = {"top_p": 0.8, "logging_steps": 2}
    state, _ = fingerprint(make_trainer(model, tmp_path, **settings))
    akl.watch(trainer := make_trainer(model, tmp_path, **settings), dump=tmp_path / "dumps")
    if broken == "disk":
        (tmp_path / "dumps").rmdir()
    else:
        trainer.model.lm_head.register_forward_hook(run_out_of_memory)
    assert fingerprint(trainer)[0] == state and caplog.text.count("training goes on") == 1
    assert logs_of(trainer.state.log_history)[2]["approxkl/reliable"] == (broken == "disk")


def test_what_cannot_be_watched_is_refused_at_once(model, tmp_path, monkeypatch):
    trainer = make_trainer(model, tmp_path)
    with pytest.raises(ValueError, match="very model that is trained"):
        akl.watch(trainer, reference=trainer.model)
    make_tokenizer(WORDS[::-1]).save_pretrained(other := save_model(tmp_path / "other"))
    with pytest.raises(ValueError, match="different vocabularies"):
        akl.watch(trainer, reference=other)
    (tmp_path / "step_1_mb0_rank0.npz").touch()
    with pytest.raises(ValueError, match="earlier run"):
        akl.watch(trainer, dump=tmp_path)
    akl.watch(trainer)
    with pytest.raises(ValueError, match="already"):
        akl.watch(trainer)
    trainer._get_per_token_logps_and_entropies = None
    with pytest.raises(ValueError, match=r"lacks _get_per_token_logps_and_entropies.*TRL 0.24"):
        akl.watch(trainer)
    for version in ("0.23.1", "1.21.0.dev0"):
        monkeypatch.setattr(sys.modules["trl"], "__version__", version)
        with pytest.raises(ValueError, match=f"TRL 0.24 to 1.20, and this is {version}"):
            akl.watch(trainer)
