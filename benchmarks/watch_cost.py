"""Print what `watch` adds to a GRPO step, in time and peak memory. It needs the `trl` extra.

    python benchmarks/watch_cost.py tiny HuggingFaceTB/SmolLM2-135M-Instruct

A model is a name on the hub, a folder, or one of SHAPES, which have random weights. Each run has
its own process and the same seed, so the runs with and without `watch` draw the same tokens. Time
is taken within the watched run, since two runs differ by more than `watch` adds. On a GPU, time is
by the clock and memory is torch's. Otherwise they are CPU time and resident memory.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import datasets
import tokenizers
import torch
import transformers
import trl

import approxkl as akl

# Vocabulary, width, the width of the MLP, layers, heads, key-value heads. The second is SmolLM2.
SHAPES = {"tiny": (1000, 64, 128, 2, 2, 2), "135m": (49152, 576, 1536, 30, 9, 3)}
PROMPTS = ["Once upon a time there was", "The three causes of the war were", "def sort(items):"]
ON_GPU = torch.cuda.is_available()


def save_random_model(name: str, folder: str) -> str:
    size, *shape = SHAPES[name]
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, unk_token="w2")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="w0", eos_token="w1"
    ).save_pretrained(folder)
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    sizes = dict(zip(names.split(), shape, strict=True))
    config = transformers.LlamaConfig(vocab_size=size, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def now() -> float:
    if not ON_GPU:
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []
        self.watching = [0.0]  # the seconds of each step that were spent in `watch`

    def count(self, trainer: object, sign: int) -> None:
        """Add the time in the methods that `watch` wraps; or, inside its wrappers, take it away."""

        def timed(method: Callable[..., object]) -> Callable[..., object]:
            def call(*args: object, **kwargs: object) -> object:
                start, result = now(), method(*args, **kwargs)
                self.watching[-1] += sign * (now() - start)
                return result

            return call

        for name in ("_compute_loss", "log"):
            setattr(trainer, name, timed(getattr(trainer, name)))

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(now())
        self.watching.append(0.0)


def run(name: str, top_p: float, is_watched: bool, size: argparse.Namespace) -> tuple[float, ...]:
    """Return the median seconds of a later step's own work and of `watch`, and the peak MB."""
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            beta=0.04,
            top_p=top_p,
            per_device_train_batch_size=size.rows,
            max_completion_length=size.tokens,
            max_steps=size.steps + 1,
            logging_steps=1,
            use_cpu=not ON_GPU,
            bf16=ON_GPU,
            model_init_kwargs={"dtype": "float32"},
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        stopwatch = Stopwatch()
        trainer = trl.GRPOTrainer(
            save_random_model(name, folder) if name in SHAPES else name,
            reward_funcs=lambda completions, **_: [float(len(text)) for text in completions],
            args=config,
            train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS * size.rows}),
            callbacks=[stopwatch],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if is_watched:
            stopwatch.count(trainer, -1)
            akl.watch(trainer)
            stopwatch.count(trainer, +1)
        trainer.train()
    assert not is_watched or trainer.state.log_history[-2]["approxkl/from_logits"] == (top_p < 1)
    step = statistics.median(b - a for a, b in itertools.pairwise(stopwatch.ends))
    added = statistics.median(stopwatch.watching[1:-1])
    unit = 1 if sys.platform == "darwin" else 1024
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resident
    return step - added, added, peak / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    for option, default in {"--rows": 8, "--tokens": 64, "--steps": 5}.items():
        parser.add_argument(option, type=int, default=default)
    size = parser.parse_args()
    print("| Model | Sampler | A step | With `watch` | Peak memory | With `watch` |")
    print("|:--|:--|--:|--:|--:|--:|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, top_p in itertools.product(size.models, (1.0, 0.9)):
            runs = [pool.submit(run, name, top_p, flag, size).result() for flag in (False, True)]
            (*_, memory), (rest, added, more_memory) = runs
            print(
                f"| {name} | top-p {top_p:g} | {rest:.3g} s | {added / rest:+.2%} "
                f"| {memory:,.0f} MB | {more_memory - memory:+,.0f} MB |",
                flush=True,
            )
