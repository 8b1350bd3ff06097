"""`record` on tiny models made here. Oracle: a plain forward pass over whole sequences."""

import copy
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import approxkl as akl
from approxkl.io import sampling

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")


def make_model(folder, seed, words="</s> a b c d e", padding=0, kind="Llama", **changes):
    vocabulary = {word: index for index, word in enumerate(words.split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>"
    ).save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    if kind == "Bamba":  # a state-space layer, and then one of attention
        sizes |= {"num_hidden_layers": 2, "attn_layer_indices": [1], "num_key_value_heads": 1}
        sizes |= {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4, "pad_token_id": 0}
    if kind == "Gemma2":  # whose window is shorter than a completion
        sizes |= {"sliding_window": 4, "num_key_value_heads": 1, "head_dim": 8}
    sizes |= changes
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(vocabulary) + padding, eos_token_id=0, initializer_range=0.3, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1)  # must be ignored
    model.save_pretrained(folder)
    return model


def record(cli, *flags):
    Path("prompts.txt").write_text("a b\n\nc\n", "utf-16")
    return cli(
        "record",
        "--policy",
        "q",
        "--reference",
        "p",
        "--prompts",
        "prompts.txt",
        "--out",
        "a.npz",
        *flags,
    )


@pytest.mark.parametrize(("kind", "padding"), [("Llama", 0), ("Bamba", 0), ("Llama", 2)])
def test_it_samples_from_the_distribution_that_it_scores(cli, kind, padding):
    models = make_model("q", 0, padding=padding, kind=kind), make_model("p", 1, kind=kind)
    size = 2000
    assert record(cli, "--completions", size, "--max-tokens", 4, "--temperature", 0.8)[0] == 0
    saved = akl.read_rollouts("a.npz")
    tokens, mask = saved.tokens[:size], saved.mask[:size]
    assert saved.on_policy and np.load("a.npz")["on_policy"]
    assert saved.groups.tolist() == [0] * size + [1] * size
    assert (mask[:, 1:] == (tokens[:, :-1] != 0).cumprod(axis=1)).all()
    with torch.no_grad():
        whole = torch.tensor(np.hstack([np.tile([1, 2], (size, 1)), tokens]))
        q, p = (
            (model(whole).logits[:, 1:-1, :6] / 0.8).log_softmax(-1).numpy() for model in models
        )
    for found, logprobs in ((saved.logprob, q), (saved.ref_logprob, p)):
        assert_allclose(
            found[:size][mask],
            np.take_along_axis(logprobs, tokens[..., None], 2)[mask, 0],
            atol=1e-4,
        )
    assert_allclose(saved.exact_kl[:size][mask], (np.exp(q) * (q - p)).sum(-1)[mask], atol=1e-4)
    first = np.exp(q[0, 0])
    assert (
        np.abs(np.bincount(tokens[:, 0], minlength=6) / size - first)
        < 5 * np.sqrt(first * (1 - first) / size)
    ).all()
    assert "name a new .npz" in record(cli)[2]
    real = akl.real_pair(saved)
    for side, logprobs in zip(real, (q, p), strict=True):
        expected = np.take_along_axis(logprobs[mask], side.tokens[: mask.sum(), :6], 1)
        assert_allclose(side.logprobs[: mask.sum(), :6], expected, rtol=2e-3, atol=2e-3)


def test_prompts_share_a_batch_and_keep_their_order(cli):
    models = make_model("q", 0), make_model("p", 1)
    prompts = [[1, 2], [3], [4, 5], [2], [3, 3]]
    Path("more.txt").write_text("a b\nc\nd e\nb\nc c")
    flags = "--prompts", "more.txt", "--completions", 2, "--max-tokens", 3, "--distributions", 4
    assert record(cli, *flags)[0] == 0
    saved, kept = akl.read_rollouts("a.npz"), np.load("a.npz")["next_token_logprobs"]
    assert saved.groups.tolist() == np.repeat(range(5), 2).tolist() and len(kept) == 4
    for row, (tokens, mask) in enumerate(zip(saved.tokens, saved.mask, strict=True)):
        ids = torch.tensor([prompts[row // 2] + tokens.tolist()])
        logprobs = models[1](ids).logits[0, -4:-1].log_softmax(-1).detach().numpy()
        assert_allclose(saved.ref_logprob[row][mask], logprobs[range(3), tokens][mask], atol=1e-4)
        if row % 2 == 0 and row < 8:
            assert abs(logprobs - kept[row // 2, 1]).max(axis=1).min() < 0.01


@pytest.mark.parametrize(("first", "differs"), [("float32", True), ("bfloat16", False)])
def test_checkpoints_of_different_types_each_run_in_their_own(cli, first, differs):
    model = make_model("p", 0).to(torch.bfloat16)
    make_model("q", 0), model.save_pretrained("p")
    model.to(getattr(torch, first)).save_pretrained("q")
    assert record(cli)[0] == 0
    assert (akl.kl(*akl.real_pair("a.npz")) > 1e-8) == differs


def test_distributions_that_fail_their_check_are_left_out(cli, monkeypatch):
    words = " ".join(["</s> a b c", *(f"w{n}" for n in range(300))])
    make_model("q", 0, words), make_model("p", 1, words)
    monkeypatch.setattr("approxkl.distributions.condensed._bins_of", lambda q, _: 0 * q)
    status, printed, _ = record(cli, "--max-tokens", 2)
    assert status == 0 and "too much for a real pair" in printed
    assert akl.audit(akl.read_rollouts("a.npz"))
    with pytest.raises(ValueError, match="no next-token distributions"):
        akl.real_pair("a.npz")


@pytest.mark.parametrize("words", ["</s> a b c d e f", "</s> b a c d e"])
def test_it_refuses_different_vocabularies(cli, words):
    make_model("q", 0), make_model("p", 1, words)
    status, _, error = record(cli)
    assert status == 2 and "different vocabularies" in error and not Path("a.npz").exists()


def test_a_model_whose_cache_misleads_it_saves_nothing(cli, monkeypatch):
    make_model("q", 0), make_model("p", 1)
    forward = transformers.LlamaForCausalLM.forward

    def forgetful(self, input_ids, **options):
        positions = torch.arange(input_ids.shape[1])[None]
        return forward(self, input_ids=input_ids, position_ids=positions, **options)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forgetful)
    status, _, error = record(cli)
    assert status == 2 and "with its cache than without" in error and not Path("a.npz").exists()


def test_no_logits_are_built_for_the_prompt(cli):
    make_model("q", 0), make_model("p", 1)
    widths = []

    def note(module, _, output):
        if isinstance(module, torch.nn.Linear) and module.out_features == 6:
            widths.append(output.shape[1])

    with torch.nn.modules.module.register_module_forward_hook(note):
        assert record(cli, "--max-tokens", 1)[0] == 0
    assert set(widths) == {1}


def test_a_file_that_appears_during_a_recording_is_kept_and_so_is_the_recording(cli, monkeypatch):
    make_model("q", 0), make_model("p", 1)
    write = np.savez_compressed

    def meanwhile(*arguments, **arrays):
        Path("a.npz").write_text("mine")
        write(*arguments, **arrays)

    monkeypatch.setattr(np, "savez_compressed", meanwhile)
    status, _, error = record(cli)
    [aside] = Path().glob("a.*.npz")
    assert status == 2 and aside.name in error and Path("a.npz").read_text() == "mine"
    assert akl.read_rollouts(aside).mask.any()


PROMPTS = ["a b", "c", "d e a b", "e e"]


def recorded(policy, reference, **options):
    settings = {"completions": 3, "max_tokens": 40, "rng": 0, "progress": False} | options
    return akl.record(policy, reference, PROMPTS, **settings)


@torch.no_grad()
def assert_is_of(run, policy, reference, atol=1e-4):
    """Score each row again: alone, unpadded and without a cache."""
    for row, mask in enumerate(run.mask):
        prompt = [" abcde".index(word) for word in run.prompts[run.groups[row]].split()]
        tokens = run.tokens[row, mask].tolist()
        ids = torch.tensor([prompt + tokens])
        q, p = (
            model(ids).logits[0, len(prompt) - 1 : -1, :6].double().log_softmax(1).numpy()
            for model in (policy, reference)
        )
        expected = q[range(len(q)), tokens], p[range(len(q)), tokens], (np.exp(q) * (q - p)).sum(1)
        found = (x[row, mask] for x in (run.logprob, run.ref_logprob, run.exact_kl))
        assert_allclose(list(found), expected, atol=atol)
    assert run.exact_kl.max() > 10 * atol


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "Bamba", "Gemma2", "Mamba", "Bloom"])
def test_several_references_score_the_same_draws(kind):
    policy, near = make_model("q", 0, kind=kind), make_model("near", 1, kind=kind)
    far = make_model("far", 2)
    runs = recorded(policy, {"near": near, "far": Path("far")}, tokenizer=tokenizer_of("q"))
    assert_is_of(runs["near"], policy, near), assert_is_of(runs["far"], policy, far)
    assert (runs["near"].tokens == runs["far"].tokens).all() and np.ptp(runs["far"].mask.sum(1)) > 1
    assert (recorded("q", "far", batch_size=5).tokens == runs["far"].tokens).all()
    assert (recorded("q", "far", rng=1).tokens != runs["far"].tokens).any()
    result = akl.compare(*runs.values())
    assert result.same_tokens and (result.first.name, result.paired) == ("near", 4)
    runs["far"].save("far.npz")
    again = akl.read_rollouts("far.npz")
    assert akl.compare(runs["near"], again).interval == result.interval and again.on_policy
    assert akl.kl(*akl.real_pair(again)) == pytest.approx(result.second.value, rel=0.005)
    with pytest.raises(ValueError, match="name a new"):
        again.save("far.npz")


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def state_of(*models):
    weights = [(x.tolist(), x.dtype, x.requires_grad) for one in models for x in one.parameters()]
    flags = [part.training for one in models for part in one.modules()]
    return weights, flags, torch.get_rng_state().tolist(), [str(one.config) for one in models]


def test_a_loaded_model_runs_as_it_is_and_is_left_unchanged():
    policy = make_model("q", 0, attention_dropout=0.5).train()
    policy.lm_head.eval(), policy.lm_head.requires_grad_(False)
    half = copy.deepcopy(policy).to(torch.bfloat16)
    before = state_of(policy, half)
    run = recorded(policy, half, tokenizer=tokenizer_of("q"))
    assert state_of(policy, half) == before and 1e-8 < run.exact_kl[run.mask].mean() < 1e-3
    assert_is_of(
        recorded(policy, other := make_model("p", 1), tokenizer=tokenizer_of("q")),
        policy.eval(),
        other,
    )


def test_a_16_bit_model_is_at_0_from_itself():
    half = make_model("q", 0, hidden_size=64, num_hidden_layers=2).to(torch.bfloat16)
    widths, twin = [], copy.deepcopy(half)
    twin.lm_head.register_forward_hook(lambda *call: widths.append(call[2].shape[1]))
    assert not recorded(half, twin, tokenizer=tokenizer_of("q")).exact_kl.any()
    assert set(widths[:-1]) == {1}  # whatever this machine's kernels do


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per_tensor")
def test_a_quantised_model_runs_quantised(monkeypatch):
    policy = make_model("q", 0)
    small = torch.ao.quantization.quantize_dynamic(copy.deepcopy(policy), {torch.nn.Linear})
    assert 1e-6 < recorded("q", small).exact_kl.max() < 0.1
    monkeypatch.setattr(sampling, "_ROUNDED_ERROR", 0)  # as a large model exceeds the real limit
    with pytest.warns(UserWarning, match="depend on the rest of its batch"):
        recorded("q", small)


def test_an_adapter_is_compared_with_its_base(cli):
    peft = pytest.importorskip("peft")
    base = make_model("p", 0)
    config = peft.LoraConfig(
        target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("p"), config)
    adapted.save_pretrained("q")
    next(x for x in adapted.parameters() if x.requires_grad).requires_grad_(False)
    before = state_of(adapted)
    for run in (recorded(adapted, "p"), recorded(adapted, adapted.get_base_model())):
        assert_is_of(run, adapted, base)
    assert_is_of(recorded(adapted.get_base_model(), adapted), base, adapted)
    assert state_of(adapted) == before
    assert record(cli)[0] == 0
    assert_is_of(akl.read_rollouts("a.npz"), adapted, base)


@pytest.mark.parametrize("padding", [(2, 2), (1, 0)], ids=["in a spare row", "in a new row"])
def test_an_added_pad_token_is_no_mismatch(padding):
    make_model("q", 0, padding=padding[0]), make_model("p", 1, padding=padding[1])
    expected, tokenizer = recorded("q", "p"), tokenizer_of("q")
    tokenizer.add_special_tokens({"pad_token": "<pad>"}), tokenizer.save_pretrained("q")
    assert (recorded("q", "p").exact_kl == expected.exact_kl).all() and recorded("p", "q")


def test_a_checkpoint_without_a_tokenizer_takes_the_other_s():
    models = make_model("q", 0), make_model("p", 1)
    models[1].save_pretrained("bare")
    assert_is_of(recorded("q", "bare"), *models), assert_is_of(recorded("bare", "q"), *models[::-1])
    with pytest.raises(ValueError, match="no model comes with a tokenizer"):
        recorded("bare", models[0])


def test_a_loaded_model_of_another_tokenizer_is_refused():
    make_model("q", 0), make_model("p", 1, "</s> b a c d e")
    other = transformers.AutoModelForCausalLM.from_pretrained("p")
    with pytest.raises(ValueError, match="different vocabularies"):
        recorded("q", other, tokenizer=tokenizer_of("q"))


def test_no_tensor_grows_with_completions_and_length(monkeypatch):
    words = " ".join(["</s> a b c d e", *(f"w{n}" for n in range(5000))])
    policy, reference, sizes = make_model("q", 0, words), make_model("p", 1, words), []
    monkeypatch.setattr(sampling, "_MOST_LOGITS", 400_000)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def largest(**size):
        with Watch():
            assert recorded(policy, reference, tokenizer=tokenizer, **size).mask.mean() > 0.9
        return max(sizes)

    tokenizer = tokenizer_of("q")
    assert largest(completions=16, max_tokens=4) == largest(completions=32, max_tokens=40)


def test_the_command_writes_a_file_for_each_reference(cli):
    make_model("q", 0), make_model("p", 1), make_model("lr=3", 2)
    flags = "--reference", "far=lr=3", "--reference", "lr=3", "--out", "runs"
    status, printed, progress = record(cli, *flags)
    assert status == 0 and "recording: 100%" in progress
    assert sorted(path.name for path in Path("runs").iterdir()) == ["far.npz", "lr=3.npz", "p.npz"]
    assert cli(*printed.splitlines()[-1].split()[2:])[0] == 0
    assert "name a new" in record(cli, *flags)[2]
    given = "--policy", "q", "--prompts", "prompts.txt", "--reference", "only=p", "--out", "runs"
    assert cli("record", *given)[0] == 0 and Path("runs/only.npz").exists()
    shutil.copytree("p", "other/p")
    assert "share a file" in record(cli, "--reference", "other/p", "--out", "more")[2]


def test_bad_input_is_named():
    policy, tokenizer = make_model("q", 0), tokenizer_of("q")
    broken = copy.deepcopy(policy)
    broken.lm_head.weight.data[0, 0] = math.nan
    for arguments, options, message in (
        ((policy, policy.model), {}, "not a LlamaModel"),
        ((policy, {}), {}, "is empty"),
        ((policy, {"mine": broken}), {}, "mine gives logits that are NaN"),
        ((broken, policy), {}, "logits that are NaN"),
        ((policy, policy), {"max_tokens": 1e4}, "must fit the models' 2048 positions"),
        ((policy, policy), {"completions": 1e6}, "past the limit"),
    ):
        with pytest.raises(ValueError, match=message):
            recorded(*arguments, tokenizer=tokenizer, **options)


def test_a_prompt_that_is_given_twice_is_one_cluster():
    make_model("q", 0), make_model("p", 1)
    run = akl.record("q", "p", ["b", "a", "b"], completions=2, max_tokens=2, rng=0)
    assert run.groups.tolist() == [0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_an_adapter_of_virtual_tokens_is_run_without_a_cache(kind):
    peft = pytest.importorskip("peft")
    base = make_model("p", 0)
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    adapted = peft.get_peft_model(copy.deepcopy(base), config).eval()

    def plain(ids):
        return SimpleNamespace(logits=adapted(ids).logits[:, -ids.shape[1] :])

    assert_is_of(recorded(adapted, "p"), plain, base)


def test_a_merged_adapter_is_not_switched_off():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(make_model("p", 0), config)
    adapted.merge_adapter()
    before = state_of(adapted)
    with pytest.raises(ValueError, match="is merged"):
        recorded(adapted, adapted.get_base_model(), tokenizer="p")
    assert recorded(adapted, "p").exact_kl.max() > 1e-3 and state_of(adapted) == before


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_may_have_added_a_pad_token():
    peft = pytest.importorskip("peft")
    base, tokenizer = make_model("p", 0), tokenizer_of("p")
    tokenizer.add_special_tokens({"pad_token": "<pad>"}), tokenizer.save_pretrained("q")
    model = transformers.AutoModelForCausalLM.from_pretrained("p")
    model.resize_token_embeddings(len(tokenizer))
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(model, config)).save_pretrained("q")
    assert_is_of(recorded("q", "p"), adapted, base)


def test_two_added_tokens_of_one_id_are_a_mismatch():
    for seed, (name, token) in enumerate({"q": "<think>", "p": "<tool>"}.items()):
        make_model(name, seed, padding=1)
        tokenizer = tokenizer_of(name)
        tokenizer.add_tokens([token]), tokenizer.save_pretrained(name)
    with pytest.raises(ValueError, match="different vocabularies"):
        recorded("q", "p")


def test_log_probs_that_look_like_sentinels_do_not_stop_a_recording():
    policy, reference = make_model("q", 0), make_model("p", 1)
    cold = recorded("q", "p", temperature=1e-4, max_tokens=4)
    assert np.nanmin(cold.ref_logprob) < -1024
    reference.lm_head.register_forward_hook(
        lambda *call: call[2].index_fill(2, torch.tensor(3), -1e9)
    )
    assert recorded(policy, reference, tokenizer="q").exact_kl.max() > 1e6


def test_offloaded_weights_are_no_device():
    models = make_model("q", 0), make_model("p", 1)
    places = {"model.embed_tokens": "disk", "lm_head": "cpu"}
    places |= dict.fromkeys(("model.layers", "model.norm", "model.rotary_emb"), "cpu")
    policy = transformers.AutoModelForCausalLM.from_pretrained(
        "q", device_map=places, offload_folder="x"
    )
    assert_is_of(recorded(policy, "p"), *models)
