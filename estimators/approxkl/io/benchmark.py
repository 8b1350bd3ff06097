"""The real pairs that come with the package, and a user's own from a recording.

benchmarks/real_pairs/make.py records the bundled ones.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from approxkl._core import checks
from approxkl.distributions.condensed import BINS, LISTED, Outcomes
from approxkl.distributions.real import NextTokens, Text
from approxkl.io.reading import read_rollouts
from approxkl.io.rollouts import Rollouts

if TYPE_CHECKING:
    import pandas as pd

VERSION = 1  # of the set. A change to any of its files needs the next one
_SMALL, _LARGE = "SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"
BUNDLED = {  # what q and p are
    "smollm2/bfloat16": (f"{_SMALL} run in bfloat16", "the same in float32"),
    "smollm2/int8": (_SMALL, "the same with int8 weights"),
    "smollm2/int4": (_SMALL, "the same with int4 weights"),
    "smollm2/grpo-4": (f"{_SMALL} after 4 steps of GRPO", "the same before them"),
    "smollm2/grpo-32": (f"{_SMALL} after 32 steps of GRPO", "the same before them"),
    "smollm2/base": (_SMALL, "its base model"),
    "smollm2/student": (_SMALL, _LARGE),
    "smollm2/teacher": (_LARGE, _SMALL),
    "gpt2/bfloat16": ("GPT-2 run in bfloat16", "the same in float32"),
    "gpt2/int8": ("GPT-2", "the same with int8 weights"),
    "gpt2/int4": ("GPT-2", "the same with int4 weights"),
    "gpt2/student": ("DistilGPT2", "its teacher, GPT-2"),
}


def file_of(name: str) -> Path:
    return Path(__file__).with_name("pairs") / f"{name.replace('/', '-')}.npz"


def real_pair(source: str | os.PathLike[str] | Rollouts) -> tuple[NextTokens, NextTokens]:
    """Return two language models' next-token distributions, as a q and a p.

    One draw is a position in some recorded text, and then a token there. Every moment is exact,
    and neither torch nor a network is needed.

    Parameters
    ----------
    source
        A name from `real_pairs`; or a file that `approxkl record` wrote, or its `Rollouts`.

    Returns
    -------
    q and p, for `kl`, `exact_moments`, `samples_needed`, `simulate` or `expected_gradient`. Each
    has `logprobs`, of positions × outcomes, and each position's `sequence` and `prompt`.

    Notes
    -----
    A head has at most 32 tokens. Each of the 28 bins stands for so many equally likely tokens,
    which have its mass and its entropy under q. So an estimator that depends on a rare token's own
    probability sees that of its bin. In a sequence, the tokens are drawn afresh but the prefixes
    stay as recorded, and its KL is divided by the mean length. A draw from p is at the same
    position as q's.

    Examples
    --------
    >>> import approxkl as akl
    >>> q, p = akl.real_pair("smollm2/int8")
    >>> round(akl.kl(q, p), 4)
    0.0016
    """
    if isinstance(source, Rollouts):
        return _sides(source, source.origin.path or "these rollouts")
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"give a real pair's name, a file or Rollouts, not {source!r:.60}")
    if name := bundled_name(source):
        return _bundled(name)
    return _sides(read_rollouts(source), os.fspath(source))


def bundled_name(source: str | os.PathLike[str]) -> str:
    """Return the bundled pair that is meant, or "" for a file, which has a suffix."""
    if not isinstance(source, str) or Path(source).suffix:
        return ""
    return checks.choice("real pair", source, BUNDLED)


@functools.cache
def _bundled(name: str) -> tuple[NextTokens, NextTokens]:
    return _sides(read_rollouts(file_of(name)), name)


def _sides(rollouts: Rollouts, name: str) -> tuple[NextTokens, NextTokens]:
    stored, mask = rollouts.outcomes, rollouts.mask
    if stored is None:
        raise ValueError(
            f"{name} holds no next-token distributions, only the tokens that were drawn: make it "
            "with this release's `approxkl record`"
        )
    widths = LISTED + BINS, LISTED + BINS, BINS, LISTED
    if [array.shape for array in stored] != [(*mask.shape, width) for width in widths]:
        raise ValueError(f"the distributions in {name} do not line up with its tokens")
    outcomes, row = Outcomes(*(array[mask] for array in stored)), np.nonzero(mask)[0]
    with np.errstate(all="ignore"):
        is_whole = np.isclose(outcomes.log_totals(), 0, atol=0.05)
    if not (is_whole.size and is_whole.all()):
        raise ValueError(f"{name} needs a mask that counts some tokens, and only recorded ones")
    prompt = row if rollouts.groups is None else np.asarray(rollouts.groups)[row]
    numbers = (
        np.unique(labels, axis=0, return_inverse=True)[1].ravel() for labels in (row, prompt)
    )
    text = Text(name, outcomes, *numbers)
    return NextTokens(text, 0), NextTokens(text, 1)


def real_pairs() -> pd.DataFrame:
    """Return the real pairs that come with approxkl, from the nearest to the farthest.

    Returns
    -------
    A DataFrame with each pair's `name`, what its `q` and `p` are, its `kl` for a token, its numbers
    of `positions` and `prompts`, and the set's `version`.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.real_pairs().query("kl > 1")["name"].tolist()
    ['smollm2/base']
    """
    import pandas as pd

    rows = []
    for name, words in BUNDLED.items():
        q, p = _bundled(name)
        sizes = len(q.prompt), q.prompt.max() + 1
        rows.append((name, *words, q._pair(p, q).kl, *sizes, VERSION))
    table = pd.DataFrame(rows, columns=["name", "q", "p", "kl", "positions", "prompts", "version"])
    return table.sort_values("kl", ignore_index=True)
