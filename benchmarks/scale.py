"""Print the time and the peak memory of large runs, each in a process of its own."""

import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd

SHIFT = "akl.Normal(0, 1), akl.Normal(1, 1)"
WIDE = "*(akl.MultivariateNormal(np.full(1000, m), np.eye(1000)) for m in (0, 0.01))"
VOCABULARY = "*(akl.Categorical(logits=np.sin(np.arange(250_000) * s)) for s in (1, 2))"
SWEEP = """akl.run_study(dict(samples=100, figures="bias", pairs=dict(
    q=dict(family="zipf", size=1e6), p=dict(family="perturbed", scale=1),
    sweep=dict(parameter="p.scale", linspace=[0.1, 1, {}]))))"""
RUNS = {
    "simulate, 10⁷ draws": f"akl.simulate({SHIFT}, samples=1e7)",
    "simulate, 10⁸ draws": f"akl.simulate({SHIFT}, samples=1e8)",
    "simulate, 10⁹ draws": f"akl.simulate({SHIFT}, samples=1e9)",
    "simulate, 10⁷ batches of 4": f"akl.simulate({SHIFT}, samples=4, replicates=1e7)",
    "simulate, 1,000 dimensions, 10⁶ draws": f"akl.simulate({WIDE}, samples=1e6)",
    "simulate, 250,000 tokens, 100 batches of 10⁶": (
        f"akl.simulate({VOCABULARY}, samples=1e6, replicates=100)"
    ),
    "a sweep over 10⁶ outcomes, 10 values": SWEEP.format(10),
    "the same, 100 values": SWEEP.format(100),
    "audit, 10⁶ tokens from .npz": "akl.audit(akl.read_rollouts('1000.npz'))",
    "audit, 10⁷ tokens from .npz": "akl.audit(akl.read_rollouts('10000.npz'))",
    "the same in float64, with a sampler and tokens": "akl.audit(akl.read_rollouts('full.npz'))",
    "pandas.read_csv, 3 × 10⁶ rows of tokens": "pandas.read_csv('tokens.csv')",
    "read_rollouts on them": "akl.read_rollouts('tokens.csv')",
    "read_rollouts and audit on them": "akl.audit(akl.read_rollouts('tokens.csv'))",
    "read_rollouts, 5 × 10⁷ rows of tokens from Parquet": "akl.read_rollouts('limit.parquet')",
}
SCRIPT = """
import pathlib, re, time
import numpy as np, pandas, scipy.linalg, scipy.special
import approxkl as akl
start = time.perf_counter()
{}
seconds = time.perf_counter() - start
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(f"{{seconds:.2f}} s | {{int(peak) * 1.024e-3:.0f}} MB")
"""

if sys.platform != "linux":
    print("Peak memory is read from /proc, so this part runs only on Linux.")
    sys.exit()
print("\n| Work | Time | Peak memory of the process |\n|:--|--:|--:|")
with tempfile.TemporaryDirectory() as folder:
    rng = np.random.default_rng(0)
    for rows in (1000, 10_000):
        logprob = -1 - rng.standard_exponential((rows, 1000), np.float32)
        ref_logprob = logprob + 0.1 * rng.standard_normal(logprob.shape, np.float32) - 0.005
        np.savez(f"{folder}/{rows}", logprob=logprob, ref_logprob=ref_logprob, mask=logprob < 0)
    sides = {"logprob": logprob, "ref_logprob": ref_logprob, "sampler_logprob": logprob + 1e-3}
    sides = {name: side.astype(float) for name, side in sides.items()}
    np.savez(f"{folder}/full", **sides, mask=logprob < 0, tokens=np.ones(logprob.shape, int))
    sequence, position = np.indices(logprob.shape).reshape(2, -1)
    columns = {
        "logprob": logprob.ravel().astype(float),
        "ref_logprob": ref_logprob.ravel().astype(float),
    }
    tokens = pd.DataFrame({"sequence": sequence, "position": position, **columns})
    tokens[:3_000_000].to_csv(f"{folder}/tokens.csv", index=False, float_format="%.8g")
    fifths = [tokens.assign(sequence=sequence + rows * part) for part in range(5)]
    pd.concat(fifths, ignore_index=True).to_parquet(f"{folder}/limit.parquet")
    del fifths
    for name, code in RUNS.items():
        command = [sys.executable, "-c", SCRIPT.format(code)]
        measured = subprocess.check_output(command, cwd=folder, text=True).strip()
        print(f"| {name} | {measured} |", flush=True)
