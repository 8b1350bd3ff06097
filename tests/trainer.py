"""A real TRL trainer on a tiny model, and a record of what its loss saw. Run it for two ranks."""

import gc
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl
from PIL import Image

import approxkl as akl

WORDS = ["<pad>", "</s>", *"abcdefgh"]
PROMPTS = ["a", "b c", "c d e", "d", "e f g h", "f a", "g", "h b c"]
SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
SHAPE |= {"initializer_range": 0.3, "max_position_embeddings": 32, "vocab_size": len(WORDS)}
SHAPE |= {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}


def make_tokenizer(words=WORDS, **options):
    vocabulary = {word: i for i, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    options["model_input_names"] = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>", **options
    )


def save_model(folder, kind="llama", generation=None, **config):
    make_tokenizer().save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, intermediate_size=32, **SHAPE | config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    return folder


def save_vision_model(folder):
    """Return the folder, and the parts of a trainer whose prompts have an image each."""
    tokenizer = make_tokenizer([*WORDS, "<image>"], extra_special_tokens={"image_token": "<image>"})
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 4}, crop_size=4)
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}"
    transformers.LlavaProcessor(
        images, tokenizer, 2, "default", template, num_additional_image_tokens=1
    ).save_pretrained(folder)
    text = transformers.LlamaConfig(intermediate_size=32, **SHAPE | {"vocab_size": len(tokenizer)})
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=1, image_size=4, patch_size=2
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=len(WORDS)
    )
    torch.manual_seed(0)
    (model := transformers.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    pixels = np.random.default_rng(0).integers(256, size=(len(PROMPTS), 4, 4, 3), dtype=np.uint8)
    rows = {"prompt": [[{"role": "user", "content": prompt}] for prompt in PROMPTS]}
    rows["image"] = [Image.fromarray(one) for one in pixels]
    return folder, {"initial": model, "train_dataset": datasets.Dataset.from_dict(rows)}


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


class Witness:
    """Enumerates the vocabulary after each prefix: a row at a time, unpadded, with no dropout."""

    initial = None  # the reference, as a model that neither TRL nor `watch` has seen

    def compute_loss(self, model, inputs, *args, **kwargs):
        if self.initial is not None and self.model.training:
            self.model.eval()
            self.seen += [self._row(inputs, row) for row in range(len(inputs["prompt_ids"]))]
            self.model.train()
        return super().compute_loss(model, inputs, *args, **kwargs)

    @torch.no_grad()
    def _row(self, inputs, row):
        prompt = inputs["prompt_ids"][row][inputs["prompt_mask"][row] != 0]
        tokens = inputs["completion_ids"][row]
        given = {"input_ids": torch.cat([prompt, tokens])[None]}
        if "pixel_values" in inputs:
            given["pixel_values"] = inputs["pixel_values"][row][None]
        q, p = (
            (
                model(**given).logits[0, len(prompt) - 1 : -1].double() / self.temperature
            ).log_softmax(1)
            for model in (self.model, self.initial.to(tokens.device))
        )
        exact = (q.exp() * (q - p)).sum(1)
        found = {"exact_kl": exact, "k1_variance": (q.exp() * (q - p) ** 2).sum(1) - exact**2}
        found["logprob"], found["ref_logprob"] = (x[range(len(tokens)), tokens] for x in (q, p))
        old = inputs.get("old_per_token_logps")
        found["sampler_logprob"] = found["logprob"] if old is None else old[row]
        mask = (inputs["completion_mask"] * inputs.get("tool_mask", 1))[row] != 0
        labels = {"groups": str(prompt.tolist()), "step": self.state.global_step + 1}
        return {name: values[mask].tolist() for name, values in found.items()} | labels


def make_trainer(model, out, prompts=PROMPTS, drift=0.05, parts=None, kind="GRPO", **changes):
    """Keep TRL's sampler and dropout. The policy starts `drift` from the reference."""
    settings = {
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 16,
        "num_generations": 4,
        "max_completion_length": 12,
        "max_steps": 2,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "beta": 0.04,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if trl.GRPOConfig.top_k is None:  # before TRL 0.27; transformers 5 reads it as 50
        settings["top_k"] = 0
    data = datasets.Dataset.from_dict({"prompt": prompts})
    given = {"model": str(model), "train_dataset": data, "eval_dataset": data} | (parts or {})
    initial = given.pop("initial", None) or load_model(model)
    trainer = type("Witness", (Witness, getattr(trl, f"{kind}Trainer")), {})(
        reward_funcs=lambda completions, **_: [float(str(one).count("a")) for one in completions],
        args=getattr(trl, f"{kind}Config")(str(out), **settings | changes),
        **given,
    )
    trainer.initial, trainer.seen, rng = initial.eval(), [], torch.Generator().manual_seed(0)
    for weights in trainer.model.parameters():
        if weights.requires_grad:
            weights.data += drift * torch.randn(weights.shape, generator=rng).to(weights)
    return trainer


def count_passes(trainer):
    """Return a list that grows at each forward pass through either model."""
    passes = []
    for model in filter(None, (trainer.model, trainer.ref_model)):
        model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    return passes


def train_one_rank(rank, model, out):
    signal.alarm(300)  # a rank whose partner has failed would wait for it
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    # Six rows a rank, so that a prompt's four completions straddle the ranks.
    shares = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = make_trainer(model, out, **shares, max_steps=4, use_cpu=True, ddp_backend="gloo")
    assert trainer.accelerator.process_index == rank

    class TruncateOneRank(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2 and rank == 1:
                trainer.generation_config.top_p = 0.8

    trainer.add_callback(TruncateOneRank())
    akl.watch(trainer, dump=out / "dumps")
    trainer.train()
    found = {"seen": trainer.seen, "logs": trainer.state.log_history}
    (out / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    gc.freeze()
    # Forked, so that the ranks share the imports, which take longer than the training.
    fork, paths = multiprocessing.get_context("fork"), [Path(one) for one in sys.argv[1:]]
    ranks = [fork.Process(target=train_one_rank, args=(rank, *paths)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]
