"""Real log-probabilities of sampled tokens, where they came from, and which of them count.

Without a mask, the padding has to be found. A sentinel, a NaN or a 1 in both fields at a row's end
can be nothing else. But 0 and −1 may be real log-probs, so a run of those is padding only if it is
far longer than any inside the rows.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats, as_mask, is_sentinel, to_numpy
from approxkl._core.text import listed, plural, writable
from approxkl.distributions.condensed import Outcomes
from approxkl.inference.heads import Heads

FORMAT_VERSION = 1  # of the files that `approxkl record` writes
ARRAYS = {  # of Rollouts, that have a value for each token, by role
    "policy": "logprob",
    "reference": "ref_logprob",
    "mask": "mask",
    "sampler": "sampler_logprob",
    "exact": "exact_kl",
    "tokens": "tokens",
    "text": "text",
}
OUTCOME_FIELDS = tuple(f"outcome_{name}" for name in Outcomes._fields)  # in a recording
HEAD_FIELDS = ("head_logprob", "head_ref_logprob", "in_head")
_FILLERS = (1.0, 0.0, -1.0, -100.0)  # besides NaN and sentinels


@dataclass(frozen=True)
class Origin:
    """What a file holds besides the arrays of its `Rollouts`."""

    path: str = ""
    found: tuple[str, ...] = ()
    used: Mapping[str, str] = field(default_factory=dict)  # the field for each role
    notes: tuple[str, ...] = ()
    lengths: Floats | None = None  # of the rows as saved
    sequences: Floats | None = None  # the file's own label for each row
    positions: Floats | None = None  # and its own number for each token
    stored_as: Mapping[str, str] = field(default_factory=dict)  # the file's type, by role
    states: Mapping[str, Floats] = field(default_factory=dict)  # the "old" or "updated" policy
    has_reference: bool = True  # or else the two sides are two states of the policy
    not_drawn: str = ""  # why the tokens are not the policy's draws, if the file says so


@dataclass(frozen=True)
class Padding:
    values: tuple[str, ...]
    positions: int
    sequences: int


@dataclass(frozen=True, eq=False, repr=False)
class Rollouts:
    """Log-probs as sequences × tokens, or as independent draws if they are 1-D.

    Parameters
    ----------
    logprob, ref_logprob
        log q and log p of what was drawn. The other arrays, but for `groups`, have their shape.
    mask
        Which positions count. Without it, runs of a padding value at the ends of the rows are
        masked, and `padding` says so.
    groups
        A label for each row, such as its prompt.
    sampler_logprob
        The log-probs of the policy that really drew the tokens, if that was not q.
    exact_kl
        The KL over the whole vocabulary at each position, if it was saved.
    tokens, text
        The tokens' ids and text, which findings quote.
    head_logprob, head_ref_logprob, in_head
        log q and log p of q's likeliest tokens, on one more axis, with −9999 for one that is not
        known; and whether the drawn token is among those that are known on both sides.
    prompts
        The text of each prompt, if `groups` are their numbers. `compare` pairs by it.
    on_policy
        Whether the tokens are known to be draws of exactly the distribution that `logprob` scores,
        or `sampler_logprob` if there is one. `approxkl record` says so in its files.
    outcomes
        Both next-token distributions at each position, condensed, from which `real_pair` makes a
        pair. `approxkl record` saves them.
    origin
        The file and fields that these came from; `read_rollouts` sets it.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.Rollouts([[-1.0, -2.0]], [[-1.5, -1.0]], [[1, 0]]).mask
    array([[ True, False]])
    """

    logprob: Array
    ref_logprob: Array
    mask: Array = None
    _: KW_ONLY
    groups: Array = None
    sampler_logprob: Array = None
    exact_kl: Array = None
    tokens: Array = None
    text: Array = None
    head_logprob: Array = None
    head_ref_logprob: Array = None
    in_head: Array = None
    prompts: Array = None
    on_policy: bool = False
    outcomes: Outcomes | None = None
    origin: Origin = field(default_factory=Origin)
    padding: Padding | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        shape = to_numpy(self.logprob).shape
        if len(shape) not in (1, 2):
            raise ValueError(f"logprob must be 1-D or sequences × tokens, but its shape is {shape}")
        for name in ARRAYS.values():
            given = getattr(self, name)
            if given is None:
                continue
            may_be_text = name in ("tokens", "text") and not hasattr(given, "detach")
            array = np.asarray(given) if may_be_text else to_numpy(given)
            if array.shape != shape:
                raise ValueError(f"logprob has shape {shape} but {name} has {array.shape}")
            self._set(name, array.astype(np.float32) if "float16" in array.dtype.name else array)
        self._check_heads(shape)
        if self.prompts is not None:
            self._set("prompts", np.asarray(self.prompts))
            if not np.isin(self.groups, range(len(self.prompts))).all():
                raise ValueError("with prompts, groups must give each row's prompt by its number")
            self._set("groups", to_numpy(self.groups).astype(int))
        if self.mask is not None:
            self._set("mask", as_mask(self.mask, like=self.logprob))
            return
        logprob, ref_logprob = np.atleast_2d(self.logprob, self.ref_logprob)
        mask = np.ones(logprob.shape, bool)
        if self.origin.lengths is not None:
            mask = np.arange(shape[-1]) < self.origin.lengths[:, None]
        if mask.size:
            mask, padding = _without_padding(logprob, ref_logprob, mask)
            self._set("padding", padding)
        self._set("mask", mask.reshape(shape))

    def _check_heads(self, shape: tuple[int, ...]) -> None:
        given = [getattr(self, name) for name in HEAD_FIELDS]
        if all(one is None for one in given):
            return
        if any(one is None for one in given):
            raise ValueError(f"give all of {listed(list(HEAD_FIELDS))}, or none")
        head, ref_head, in_head = map(to_numpy, given)
        if not (head.shape == ref_head.shape and head.shape[:-1] == in_head.shape == shape):
            raise ValueError(
                f"in_head must have logprob's shape, {shape}, and both heads one more axis, but "
                f"they have {in_head.shape}, {head.shape} and {ref_head.shape}"
            )
        for name, one in zip(HEAD_FIELDS, (head, ref_head), strict=False):
            self._set(name, one.astype(np.float32) if "float16" in one.dtype.name else one)
        self._set("in_head", as_mask(in_head, like=self.logprob, name="in_head"))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return (
            f"<Rollouts of shape {self.logprob.shape}, in which {self.mask.sum():,} tokens count>"
        )

    @property
    def has_usable_heads(self) -> bool:
        """A list of one may be the drawn token itself: it gives a bound, but biases an estimate."""
        return self.head_logprob is not None and self.head_logprob.shape[-1] > 1

    def heads(self, counted: Floats) -> Heads | None:
        if self.head_logprob is None:
            return None
        sides = self.logprob, self.ref_logprob, self.head_logprob, self.head_ref_logprob
        q, p, head, ref_head = (side[counted].astype(float) for side in sides)
        return Heads(q, p, head, ref_head, self.in_head[counted])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a new .npz file, which `read_rollouts` and the commands read."""
        require_new_npz(Path(path))
        arrays = {name: getattr(self, name) for name in (*ARRAYS.values(), *HEAD_FIELDS, "prompts")}
        arrays |= {"group": self.groups, "on_policy": self.on_policy}
        if self.origin.not_drawn:  # which the arrays alone may not show
            arrays["not_drawn"] = self.origin.not_drawn
        arrays |= zip(OUTCOME_FIELDS, self.outcomes or (), strict=False)
        save({name: _storable(one) for name, one in arrays.items() if one is not None}, Path(path))

    def describe_token(self, index: int) -> dict[str, Any]:
        """Describe the token at a flat index, in the file's own terms."""
        at, origin = np.unravel_index(index, self.logprob.shape), self.origin
        sequence = None
        if len(at) == 2:
            sequence = at[0] if origin.sequences is None else origin.sequences[at[0]]
        token = {
            "sequence": sequence,
            "position": at[-1] if origin.positions is None else int(origin.positions[at]),
            "logprob": self.logprob[at],
            "ref_logprob": self.ref_logprob[at],
            "token": None if self.tokens is None else self.tokens[at],
            "text": None if self.text is None else str(self.text[at]),
        }
        if isinstance(token["token"], str) and self.text is None:
            token["text"], token["token"] = token["token"], None
        return {key: _plain(value) for key, value in token.items()}


def require_new_npz(path: Path) -> None:
    if path.suffix != ".npz" or os.path.lexists(path) or not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: name a new .npz file, in a folder that exists")


def save(arrays: dict[str, Any], path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".approxkl-") as folder:
        new = Path(folder, "new.npz")
        np.savez_compressed(new, **arrays, approxkl_format=FORMAT_VERSION)
        if os.path.lexists(path):  # it was free when the work began
            aside = path.with_stem(f"{path.stem}{Path(folder).name}")
            os.replace(new, aside)
            raise ValueError(f"{path} has appeared meanwhile, so this was saved as {aside}")
        os.replace(new, path)


def _storable(values: Array) -> Floats:
    array = to_numpy(values) if hasattr(values, "detach") else np.asarray(values)
    return np.array(array.tolist()) if array.dtype.hasobject else array  # which needs no pickle


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return writable(value)
    return value.item() if isinstance(value, np.generic) else value


def place_of(token: Mapping[str, Any]) -> str:
    sequence = "" if token["sequence"] is None else f"sequence {token['sequence']}, "
    return f"{sequence}position {token['position']}"


def is_scored(values: Floats) -> Floats:
    return np.asarray(np.isfinite(values) & ~is_sentinel(values))


def leave_out_unscored(rollouts: Rollouts) -> None:
    """Where the sampler stands in for q, a token that it could not score has no gap."""
    is_unscored = rollouts.mask & ~is_scored(rollouts.logprob)
    if is_unscored.any():
        tokens = plural(int(is_unscored.sum()), "counted token")
        note = f"the sampler has no log-prob for {tokens}: they are left out"
        rollouts.mask[is_unscored] = False  # in place, since a copy would lose its `padding`
        rollouts._set("origin", replace(rollouts.origin, notes=(*rollouts.origin.notes, note)))


def _without_padding(
    logprob: Floats, ref_logprob: Floats, present: Floats
) -> tuple[Floats, Padding | None]:
    """Leave out the runs of a padding value, in both fields, at either end of each row."""
    mask, values, lengths = present.copy(), [], present.sum(axis=1)
    rows = np.flatnonzero(lengths)
    # Rows that were saved at their own lengths have no padding, and may well end in a sure token.
    is_ragged = np.unique(lengths).size > max(1, lengths.size // 4) and not _in_batches(lengths)
    ends = np.tile(rows, 2), np.concatenate([lengths[rows] - 1, np.zeros_like(rows)])
    pairs = np.column_stack([logprob[ends], ref_logprob[ends]])
    is_filler = (np.isin(pairs, _FILLERS) | np.isnan(pairs) | is_sentinel(pairs)).all(axis=1)
    # By their text, since NaN does not equal itself.
    for first, second in {str(pair): pair for pair in pairs[is_filler].tolist()}.values():
        matches = _equal(logprob, first) & _equal(ref_logprob, second) & present
        from_the_end = np.logical_and.accumulate((matches | ~present)[:, ::-1], axis=1)
        trailing = from_the_end[:, ::-1] & present
        leading = np.logical_and.accumulate(matches, axis=1) & ~trailing
        inside = run_lengths(matches & ~trailing & ~leading)
        # How often the value is real: at least as often as at the position where it is rarest.
        rates = matches.sum(axis=0) / np.maximum(present.sum(axis=0), 1)
        rate = rates.min() if len(rows) > 8 else 0
        could_be_real = first in (0, -1) and second in (0, -1)
        for runs in (trailing, leading):
            if could_be_real and (is_ragged or not _stand_out(runs.sum(axis=1), inside, rate)):
                continue
            if runs.any():
                mask &= ~runs
                values += [f"{first:g}", f"{second:g}"]
    if not values:
        return mask, None
    left_out = (present & ~mask).sum(axis=1)
    distinct = tuple(dict.fromkeys(values))
    return mask, Padding(distinct, int(left_out.sum()), int(np.count_nonzero(left_out)))


def _in_batches(lengths: Floats) -> bool:
    """Tell whether the rows come in stretches of one width, as from padded micro-batches."""
    is_as_next = np.diff(lengths) == 0
    return bool(is_as_next[:1].any() and (is_as_next[1:] | is_as_next[:-1]).all())


def _equal(values: Floats, value: float) -> Floats:
    return np.asarray(np.isnan(values) if np.isnan(value) else values == value)


def run_lengths(matches: Floats) -> Floats:
    edges = np.flatnonzero(np.diff(matches.ravel(), prepend=False, append=False))
    return edges[1::2] - edges[::2]


def _stand_out(sizes: Floats, inside: Floats, rate: float) -> bool:
    """Tell whether runs at the ends are too long to be real, going by those inside the rows."""
    if sizes.sum() < 2 or (sizes.size > 1 and np.ptp(sizes) == 0 and sizes[0] < 4):
        return False  # every row closes with the same sure tokens
    if sizes.size * rate ** sizes.max() > 1e-4:
        return False
    if not inside.size:
        return True
    longest = inside.max()
    is_common = sizes.mean() > 3 * inside.mean() and sizes.sum() > 3 * longest
    return bool(sizes.max() > 2 * longest + 2 or is_common)
