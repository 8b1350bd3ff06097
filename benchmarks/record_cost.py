"""Time `record` beside what a user would write: `generate`, and a pass through each reference.

It downloads SmolLM2-135M and its instructed version. Both contenders draw without an end token, so
that they do the same work.
"""

import copy
from pathlib import Path

import torch
import transformers
from timing import race

import approxkl as akl

PROMPTS = (Path(__file__).parent / "real_pairs" / "prompts.txt").read_text().splitlines()
POLICY, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
CASES = [  # prompts, completions, tokens, references, and the type
    (16, 4, 64, 1, torch.float32),
    (16, 4, 64, 2, torch.float32),
    (16, 1, 64, 1, torch.float32),
    (4, 4, 32, 1, torch.float32),
    (16, 4, 64, 1, torch.bfloat16),
]


def contenders(count, completions, tokens, references, dtype):
    load = transformers.AutoModelForCausalLM.from_pretrained
    policy, base = (load(name, dtype=dtype).to(DEVICE) for name in (POLICY, BASE))
    others = {number: copy.deepcopy(base) for number in range(references)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(POLICY, padding_side="left")
    tokenizer.eos_token = policy.generation_config.eos_token_id = None
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[:count]]

    @torch.no_grad()
    def plain():
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        given = tokenizer.apply_chat_template(chats, return_dict=True, **options).to(DEVICE)
        sampler = {"do_sample": True, "top_k": 0, "num_return_sequences": completions}
        ids = policy.generate(**given, **sampler, max_new_tokens=tokens)
        mask = given["attention_mask"].repeat_interleave(completions, 0)
        mask = torch.nn.functional.pad(mask, (0, tokens), value=1)
        for model in others.values():
            model(ids, attention_mask=mask, logits_to_keep=tokens + 1, use_cache=False)

    def ours():
        sizes = {"completions": completions, "max_tokens": tokens}
        runs = akl.record(
            policy, others, chats, tokenizer=tokenizer, **sizes, rng=0, progress=False
        )
        assert runs[0].mask.all() and runs[0].outcomes

    return {"record": ours, "plain": plain}


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
print("| Prompts × completions × tokens | References | Type | `record` | The peer | Ratio |")
print("|:--|--:|:--|--:|--:|--:|")
for case in CASES:
    ours, plain = race(contenders(*case), DEVICE == "cuda", rounds=3).values()
    size, dtype = " × ".join(map(str, case[:3])), str(case[4]).removeprefix("torch.")
    print(
        f"| {size} | {case[3]} | {dtype} | {ours:.1f} s | {plain:.1f} s | {ours / plain:.2f} |",
        flush=True,
    )
