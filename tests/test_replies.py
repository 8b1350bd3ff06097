"""Servers' replies. Oracles: the distributions that wrote them, and two real servers' agreement."""

import json
import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose
from pytest import approx
from scipy.special import log_softmax

import approxkl as akl
from approxkl.inference.heads import check_draws

REAL = ROOT / "tests/replies"
WORDS, PROMPT, TOP = 60, 3, 5


def world(rows=24, length=12, noise=0.3, sampler=lambda q: q, seed=0):
    """Return log q and log p at each position, and tokens: each two rows share a prompt."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(rows, PROMPT + length, WORDS)) * 2.5
    q, p = log_softmax(logits, 2), log_softmax(logits + noise * rng.normal(size=logits.shape), 2)
    tokens = (sampler(q) + rng.gumbel(size=q.shape)).argmax(axis=2)
    tokens[:, :PROMPT] = np.column_stack([np.zeros(rows), *np.divmod(np.arange(rows) // 2, WORDS)])
    return q, p, tokens


def top(logprobs, k=TOP):
    return np.argsort(-logprobs)[:k].tolist()


def entry(logprobs, token, **more):
    text = f" é{token}"
    return {"token": text, "logprob": logprobs[token], "bytes": list(text.encode()), **more}


def chat_tokens(rows, tokens, listed=lambda row, token: top(row), ids=False):
    def one(row, token):
        return entry(row, token, id=token) if ids else entry(row, token)

    return [
        one(row, token) | {"top_logprobs": [one(row, other) for other in listed(row, token)]}
        for row, token in zip(rows[PROMPT:], tokens[PROMPT:], strict=True)
    ]


def drawn_first(row, token):
    return list(dict.fromkeys([token, *top(row)]))


def completions(rows, tokens, start):
    pairs = list(zip(rows, tokens, strict=True))[start:]
    logprobs = {
        "tokens": [f" é{token}" for _, token in pairs],
        "token_logprobs": [row[token] for row, token in pairs],
        "top_logprobs": [
            {f" é{x}": row[x] for x in drawn_first(row, token)} for row, token in pairs
        ],
    }
    if not start:
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
    return {"choices": [{"logprobs": logprobs}]}


def prompt_logprobs(rows, tokens):
    listed = [
        {x: {"logprob": row[x], "decoded_token": f" é{x}"} for x in drawn_first(row, token)}
        for row, token in zip(rows[1:], tokens[1:], strict=True)
    ]
    return {"choices": [{"text": "!", "logprobs": None, "prompt_logprobs": [None, *listed]}]}


def sglang(rows, tokens, split):
    def triple(row, token):
        return [row[token], token, f" é{token}"]

    drawn = [triple(row, token) for row, token in zip(rows, tokens, strict=True)]
    tops = [[triple(row, other) for other in top(row)] for row in rows]
    drawn[0][0] = tops[0] = None
    if split == len(tokens):  # it has to write one more
        drawn, tops = [*drawn, triple(rows[0], top(rows[0])[0])], [*tops, tops[-1]]
    fields = {"input_token_logprobs": drawn[:split], "output_token_logprobs": drawn[split:]}
    fields |= {"input_top_logprobs": tops[:split], "output_top_logprobs": tops[split:]}
    return {"text": "", "meta_info": fields}


WRITERS = {
    "OpenAI's chat": lambda *x: {"choices": [{"logprobs": {"content": chat_tokens(*x)}}]},
    "vLLM's chat": lambda *x: {
        "choices": [{"logprobs": {"content": chat_tokens(*x, lambda *at: drawn_first(*at)[:TOP])}}]
    },
    "completions": lambda *x: completions(*x, PROMPT),
    "completions with echo": lambda *x: completions(*x, 0) | {"usage": {"prompt_tokens": PROMPT}},
    "responses": lambda *x: {
        "output": [{"type": "reasoning"}, {"content": [{"logprobs": chat_tokens(*x)}]}]
    },
    "SGLang": lambda *x: sglang(*x, PROMPT),
    "llama.cpp": lambda *x: {"completion_probabilities": chat_tokens(*x, ids=True)},
}
SCORERS = {
    "echo": lambda *x: completions(*x, 0),
    "prompt_logprobs": prompt_logprobs,
    "SGLang's input": lambda rows, tokens: sglang(rows, tokens, len(tokens)),
}
EVERY = WRITERS | SCORERS


def replies(shape, logprobs, tokens):
    return [EVERY[shape](*row) for row in zip(logprobs, tokens.tolist(), strict=True)]


def saved(path, records):
    Path(path).write_text("".join(json.dumps(one) + "\n" for one in records), "utf-8")
    return path


def read(mine, theirs):
    return akl.read_rollouts(saved("q.jsonl", mine), reference_file=saved("p.jsonl", theirs))


def drawn(logprobs, tokens, start=PROMPT):
    return np.take_along_axis(logprobs, tokens[..., None], 2)[:, start:, 0]


def bucket(q, p, k, ref_k):
    """The KL at each position when all tokens but those in both lists are one outcome."""
    is_in = (q >= np.sort(q)[..., [-k]]) & (p >= np.sort(p)[..., [-ref_k]])
    tail, ref_tail = ((np.exp(side) * ~is_in).sum(-1) for side in (q, p))
    return (np.exp(q) * (q - p) * is_in).sum(-1) + tail * np.log(tail / ref_tail), is_in


def codes(audit):
    return [finding.code for finding in audit.findings]


@pytest.mark.parametrize("scorer", [*SCORERS, "OpenAI's chat", "llama.cpp"])
@pytest.mark.parametrize("writer", WRITERS)
def test_any_server_s_draws_join_any_other_s_scores(writer, scorer):
    q, p, tokens = world()
    found = read(replies(writer, q, tokens), replies(scorer, p, tokens))
    assert_allclose([found.logprob, found.ref_logprob], [drawn(q, tokens), drawn(p, tokens)])
    # vLLM's chat gives the last place to the drawn token, so only the others are sure to be top.
    bound, is_in = bucket(q, p, TOP - (writer == "vLLM's chat"), TOP)
    assert (found.in_head == drawn(is_in, tokens)).all()
    audit = akl.audit(found)
    assert audit.lower_bound.value == approx(bound[:, PROMPT:].mean(), rel=1e-6)
    assert not audit.findings and audit.recommended.reliable
    assert scorer not in SCORERS or audit.recommended.clusters == len(tokens) // 2


@pytest.mark.parametrize("theirs", SCORERS)
@pytest.mark.parametrize("mine", SCORERS)
def test_a_fixed_text_gives_the_bound_and_no_estimate(mine, theirs):
    q, p, tokens = world(rows=2, length=3)
    found = read(replies(mine, q, tokens), replies(theirs, p, tokens))
    assert_allclose([found.logprob, found.ref_logprob], [drawn(x, tokens, 1) for x in (q, p)])
    audit = akl.audit(found)
    assert "not-drawn" in codes(audit) and not audit.recommended.reliable
    assert audit.lower_bound.value == approx(bucket(q, p, TOP, TOP)[0][:, 1:].mean(), rel=1e-6)


def test_on_policy_says_that_a_scored_text_was_drawn():
    q, p, tokens = world()
    q, p, tokens = (x[:, PROMPT - 1 :] for x in (q, p, tokens))
    found = read(replies("echo", q, tokens), replies("echo", p, tokens))
    assert (
        codes(akl.audit(found)) == ["not-drawn"] and not akl.audit(found, on_policy=True).findings
    )


def test_every_way_to_save_them_gives_one_result(cli):
    q, p, tokens = world()
    mine, theirs = replies("OpenAI's chat", q, tokens), replies("prompt_logprobs", p, tokens)
    expected = akl.audit(read(mine, theirs)).to_dict()
    in_twos = [
        {"choices": a["choices"] + b["choices"]} for a, b in zip(mine[::2], mine[1::2], strict=True)
    ]
    Path("list.json").write_text(json.dumps(mine, indent=1))
    pairs = [{"teacher": b, "student": a} for a, b in zip(mine, theirs, strict=True)]
    named = [{"int8": b, "full": a} for a, b in zip(mine, theirs, strict=True)]
    beside = ["--reference-file", "p.jsonl"]
    for arguments in (
        ["list.json", *beside],
        [saved("twos.jsonl", in_twos), *beside],
        [saved("lists.jsonl", [mine[:5], mine[5:]]), *beside],
        [saved("batch.jsonl", [{"id": 1, "response": {"body": one}} for one in mine]), *beside],
        [saved("null.jsonl", [one | {"prompt": None} for one in mine]), *beside],
        [saved("within.json", [{"model": "q", "responses": mine}]), *beside],
        [saved("by_id.json", [{f"id-{n}": one for n, one in enumerate(mine)}]), *beside],
        [
            saved(
                "prompts.jsonl", [{"prompt": n, "all": mine[n : n + 2]} for n in range(0, 24, 2)]
            ),
            *beside,
        ],
        [saved("both.jsonl", pairs)],
        [saved("named.jsonl", named), "--policy", "full", "--reference", "int8"],
    ):
        found = json.loads(cli("audit", *arguments, "--json")[1])
        for key in ("recommended", "lower_bound"):
            assert found[key]["interval"] == approx(expected[key]["interval"]), arguments
    assert "choose the policy with --policy" in cli("audit", "named.jsonl")[2]
    assert "one side's replies" in cli("audit", "list.json")[2]


def test_an_engine_s_replies_join_a_trainer_s_arrays():
    q, p, tokens = world()
    mask = np.pad(np.ones((len(q), 12)), [(0, 0), (0, 2)])
    arrays = {"logprob": drawn(p, tokens), "tokens": tokens[:, PROMPT:]}
    np.savez("p.npz", mask=mask, **{k: np.pad(x, [(0, 0), (0, 2)]) for k, x in arrays.items()})
    found = akl.read_rollouts(
        saved("q.jsonl", replies("SGLang", q, tokens)), reference_file="p.npz"
    )
    assert_allclose([found.logprob, found.ref_logprob], [drawn(q, tokens), drawn(p, tokens)])
    assert akl.audit(found).lower_bound is None
    scores = saved("scores.jsonl", replies("prompt_logprobs", q, tokens))
    assert_allclose(akl.read_rollouts("p.npz", reference_file=scores).ref_logprob, found.logprob)
    np.savez("stale.npz", **arrays, sampler_logprob=found.logprob)
    assert "not-drawn" in codes(akl.audit(akl.read_rollouts("stale.npz", reference_file=scores)))


@pytest.mark.parametrize("scorer", [*SCORERS, "OpenAI's chat"])
@pytest.mark.parametrize("change", ["token", "prompt", "length", "rows"])
def test_tokens_that_differ_are_refused(scorer, change):
    q, p, tokens = world()
    other = tokens.copy()
    other[3, {"token": PROMPT + 4, "prompt": 1}.get(change, 0)] += change in ("token", "prompt")
    cut = {"length": np.s_[:, :-1], "rows": np.s_[:-1]}.get(change, np.s_[:])
    if (scorer, change) == ("OpenAI's chat", "prompt"):
        scorer = "SGLang"  # a chat's reply does not show its prompt
    place = {"length": "line 1 differ", "rows": "24 sequences and the reference 23"}
    with pytest.raises(ValueError, match=place.get(change, "line 4 differ")):
        read(replies("SGLang", q, tokens), replies(scorer, p[cut], other[cut]))


@pytest.mark.parametrize(
    ("shape", "sentinel"), [("responses", -9999.0), ("llama.cpp", -3.4028235e38)]
)
def test_a_sentinel_is_never_taken_for_a_log_prob(shape, sentinel):
    q, p, tokens = world()
    healthy = akl.audit(read(replies("SGLang", q, tokens), replies(shape, p, tokens)))
    p[p < np.sort(p)[..., [-TOP]]] = sentinel
    audit = akl.audit(read(replies("SGLang", q, tokens), replies(shape, p, tokens)))
    assert "sentinel" in codes(audit) and not audit.recommended.reliable
    assert audit.lower_bound == healthy.lower_bound and audit.recommended.interval[1] < 1


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"error": {"message": "overloaded"}}, "line 2 holds no reply.*overloaded"),
        ({"choices": [{"delta": {}, "logprobs": None}]}, "line 2 is a piece of a stream"),
        ({"choices": [{"logprobs": {"content": [{"token": "a"}]}}]}, "token 0 of line 2"),
        ({"choices": [{"message": {"content": "a"}, "logprobs": None}]}, "line 2 has text but no"),
        (
            {"object": "response", "output": [{"content": [{"text": "a", "logprobs": []}]}]},
            "has text",
        ),
    ],
)
def test_a_bad_line_is_named(record, message):
    q, p, tokens = world(rows=2)
    with pytest.raises(ValueError, match=message):
        read([replies("OpenAI's chat", q, tokens)[0], record], replies("echo", p, tokens))


def test_tokens_that_are_spelled_alike_stay_out_of_the_head():
    q, p, tokens = world()
    both = [json.dumps(replies("OpenAI's chat", x, tokens)) for x in (q, p)]
    for token in range(10):  # each becomes a part of a character
        both = [
            x.replace(f'"bytes": {list(f" é{token}".encode())}', '"bytes": [226]') for x in both
        ]
    found = read(*map(json.loads, both))
    is_in = bucket(q, p, TOP, TOP)[1] & (np.arange(WORDS) >= 10)
    assert (found.in_head == drawn(is_in, tokens)).all()
    mass = np.exp(found.head_ref_logprob).sum(-1)
    assert_allclose(mass, (np.exp(p) * is_in).sum(-1)[:, PROMPT:])


def truncated(share):
    def sampler(q):
        likelier = (np.exp(q)[..., None, :] * (q[..., None, :] > q[..., None])).sum(-1)
        return np.where(likelier < share, q, -math.inf)

    return sampler


SAMPLERS = {
    "greedy": lambda q: 1e9 * q,
    "top-p 0.8": truncated(0.8),
    "top-k 8": lambda q: np.where(q >= np.sort(q)[..., [-8]], q, -math.inf),
    "temperature 0.7": lambda q: q / 0.7,
    "temperature 1.4": lambda q: q / 1.4,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_tokens_that_q_did_not_draw_are_one_finding_and_leave_the_bound(name):
    q, p, tokens = world(rows=80, noise=0.05, sampler=SAMPLERS[name])
    found = read(replies("vLLM's chat", q, tokens), replies("prompt_logprobs", p, tokens))
    audit = akl.audit(found, on_policy=True)  # evidence outweighs the claim
    assert codes(audit) == ["not-drawn"] and "warning" not in str(audit)
    assert not any(one.reliable for one in (audit.recommended, *audit.estimates.values()))
    assert 0 < audit.lower_bound.value < (np.exp(q) * (q - p)).sum(-1)[:, PROMPT:].mean()


def test_a_setting_that_the_reply_names_needs_no_evidence():
    q, p, tokens = world(rows=2, length=3)
    for settings, expected in (
        ({"top_p": 0.95}, ["not-drawn"]),
        ({"top_p": 0.95, "post_sampling_probs": True}, []),
        ({"top_p": 1.0, "top_k": 0, "temperature": 1.0}, []),
    ):
        mine = [one | {"generation_settings": settings} for one in replies("llama.cpp", q, tokens)]
        assert codes(akl.audit(read(mine, replies("echo", p, tokens)))) == expected


@pytest.mark.parametrize("step", [0, 0.5])
def test_true_draws_seldom_fail_the_test_even_where_log_probs_tie(step):
    """It promises at most 1%, so 11 failures in 300 would have a chance below 1e-3."""
    rng, failures = np.random.default_rng(0), 0
    for _ in range(300):
        logits = rng.normal(size=(400, WORDS)) * 2.5
        q = log_softmax(np.round(logits / step) * step if step else logits, 1)
        logprob = q[range(400), (q + rng.gumbel(size=q.shape)).argmax(axis=1)]
        failures += check_draws(logprob, np.sort(q)[:, -TOP:]).is_failed
    assert failures <= 10


def test_the_heads_estimate_is_unbiased_for_every_server_s_lists():
    """All rows have one pair of distributions, and go through every token that q may draw."""
    q, p, _ = world(rows=2, length=1, noise=1.0)
    q, p = (np.tile(side[:1], (WORDS, 1, 1)) for side in (q, p))
    tokens = np.column_stack([np.zeros((WORDS, PROMPT), int), range(WORDS)])
    chance, kl = np.exp(q[0, -1]), np.exp(q[0, -1]) @ (q - p)[0, -1]
    for writer in WRITERS:
        found = read(replies(writer, q, tokens), replies("prompt_logprobs", p, tokens))
        assert np.array(found.heads(found.mask).k1_and_k3()) @ chance == approx([kl, kl]), writer


def test_heads_narrow_the_interval_and_survive_a_file(cli):
    q, p, tokens = world(rows=64, length=40, noise=0.1)
    found = read(replies("llama.cpp", q, tokens), replies("prompt_logprobs", p, tokens))
    best, kl = akl.audit(found).recommended, (np.exp(q) * (q - p)).sum(-1)[:, PROMPT:].mean()
    plain = akl.estimate(found.logprob, found.ref_logprob, groups=found.groups)
    assert best.interval[0] < kl < best.interval[1]
    assert np.ptp(best.interval) < np.ptp(plain.interval)
    found.save("mine.npz")
    assert akl.audit(akl.read_rollouts("mine.npz")).recommended == best
    swapped = akl.read_rollouts("mine.npz", policy="ref_logprob", reference="logprob")
    assert swapped.head_logprob is None
    assert cli("audit", "mine.npz", "--out", "report")[0] == 0


def test_two_real_servers_agree_on_one_model():
    found = akl.read_rollouts(
        REAL / "llama_wrote.jsonl.gz", reference_file=REAL / "vllm_scored.jsonl.gz"
    )
    assert found.mask.sum() == 48 and found.logprob.min() < -3
    assert_allclose(found.logprob, found.ref_logprob, atol=0.02)
    is_shared = found.head_ref_logprob > -9999
    assert is_shared.mean() > 0.98
    assert_allclose(found.head_logprob[is_shared], found.head_ref_logprob[is_shared], atol=0.02)


@pytest.mark.parametrize("path", sorted(REAL.glob("*.json")), ids=lambda path: path.stem)
def test_a_real_reply_is_read(path):
    found, text = akl.read_rollouts(path, reference_file=path), path.read_text("utf-8")
    count = {"llama_completion_n2": 8, "llama_completion_utf8": 2, "vllm_completions_echo_max0": 3}
    assert found.mask.sum() == count.get(path.stem, 4)
    if "post_sampling" not in path.stem:
        assert all(repr(value)[:12] in text for value in found.logprob[found.mask].tolist())
    assert akl.audit(found).lower_bound.value == approx(0, abs=1e-12)


def test_rounding_to_16_bits_does_not_pass_for_a_bound(cli):
    q, p, tokens = world(rows=200, noise=0.002)
    kl = (np.exp(q) * (q - p)).sum(-1)[:, PROMPT:].mean()
    q, p = (side.astype(ml_dtypes.bfloat16).astype(float) for side in (q, p))
    audit = akl.audit(read(replies("SGLang", q, tokens), replies("SGLang's input", p, tokens)))
    assert audit.lower_bound.interval[0] < kl < audit.lower_bound.value
    assert cli("audit", "q.jsonl", "--reference-file", "p.jsonl", "--max-kl", 1.1 * kl)[0] == 3


def test_a_shared_end_of_the_prompts_is_not_one_prompt():
    q, p, tokens = world()
    tokens[:, :PROMPT] = 7
    assert (
        read(replies("OpenAI's chat", q, tokens), replies("SGLang's input", p, tokens)).groups
        is None
    )


def test_a_short_answer_is_not_found_inside_another_question():
    q, p, tokens = world(rows=2, length=8)
    tokens[:, PROMPT:] = [[1, 2, 5, 5, 5, 5, 5, 1], [1, 2, 6, 6, 6, 6, 6, 2]]
    mine = replies("OpenAI's chat", *(x[:, -PROMPT - 1 :] for x in (q, tokens)))
    theirs = replies("prompt_logprobs", p, tokens)
    assert_allclose(read(mine, theirs).ref_logprob, drawn(p, tokens, -1))
    with pytest.raises(ValueError, match="line 1 differ"):
        read(mine, theirs[::-1])


def test_prompts_that_the_replies_name_must_agree():
    q, _, tokens = world(rows=2)
    mine = [one | {"prompt": f"<{n}>"} for n, one in enumerate(replies("llama.cpp", q, tokens))]
    for prompts, message in (
        (["0", "1"], "prompt of line 1 differs"),
        (["<1>", "<0>"], "another order"),
    ):
        with pytest.raises(ValueError, match=message):
            read(mine, [one | {"prompt": text} for one, text in zip(mine, prompts, strict=True)])


@pytest.mark.parametrize("length", [1, 12])
def test_ids_alone_are_not_matched_with_text_alone(length):
    q, p, tokens = world(length=length)
    theirs = json.loads(
        re.sub(r'" \\u00e9\d+"', "null", json.dumps(replies("SGLang's input", p, tokens)))
    )
    with pytest.raises(ValueError, match="neither ids nor text in common"):
        read(replies("OpenAI's chat", q, tokens), theirs)


@pytest.mark.parametrize("listed", [lambda row, _: top(row, 1), lambda _, token: [token]])
@pytest.mark.parametrize("is_greedy", [False, True])
def test_a_list_of_one_token_shows_greedy_text_and_no_more(listed, is_greedy):
    q, p, tokens = world(sampler=SAMPLERS["greedy"] if is_greedy else lambda q: q)
    mine = [
        {"logprobs": {"content": chat_tokens(*row, listed)}}
        for row in zip(q, tokens.tolist(), strict=True)
    ]
    audit = akl.audit(read(mine, replies("prompt_logprobs", p, tokens)))
    assert codes(audit) == ["not-drawn"] * is_greedy


def test_a_scorer_that_lists_only_the_drawn_token_gives_no_head():
    q, p, tokens = world(sampler=SAMPLERS["top-p 0.8"])
    rows = zip(p, tokens.tolist(), strict=True)
    theirs = [{"logprobs": {"content": chat_tokens(*row, lambda _, x: [x])}} for row in rows]
    assert not read(replies("llama.cpp", q, tokens), theirs).in_head.any()


def test_a_list_of_the_drawn_token_alone_does_not_enter_the_estimate():
    q, p, tokens = world(rows=3, length=2, sampler=SAMPLERS["top-p 0.8"])
    rows = zip(q, tokens.tolist(), strict=True)
    mine = [{"logprobs": {"content": chat_tokens(*row, lambda _, x: [x])}} for row in rows]
    found = read(mine, replies("prompt_logprobs", p, tokens))
    audit = akl.audit(found)
    plain = akl.estimate(found.logprob, found.ref_logprob, groups=found.groups)
    assert audit.lower_bound and audit.recommended.interval == plain.interval
    assert akl.compare(found, found).basis == "tokens"


def test_a_fixed_text_is_still_one_after_it_is_saved(cli):
    q, p, tokens = world(rows=2, length=3)
    read(replies("echo", q, tokens), replies("echo", p, tokens)).save("a.npz")
    assert "not-drawn" in codes(akl.audit(akl.read_rollouts("a.npz")))
    assert cli("audit", "a.npz", "--max-kl", 100)[0] == 3
