"""Real log-probabilities of sampled tokens, and where they came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from approxkl._arrays import Array, Floats, as_mask, to_numpy
from approxkl._core.text import writable
from approxkl.io.fields import not_used
from approxkl.io.padding import Padding, infer_mask

FORMAT_VERSION = 1  # of the files that `approxkl record` writes


@dataclass(frozen=True)
class Origin:
    path: str = ""
    found: tuple[str, ...] = ()
    used: Mapping[str, str] = field(default_factory=dict)  # the field for each role
    notes: tuple[str, ...] = ()
    lengths: Floats | None = None  # of the rows as saved
    sequences: Floats | None = None  # the file's own label for each row
    positions: Floats | None = None  # and its own number for each token
    stored_as: Mapping[str, str] = field(default_factory=dict)  # the file's type, by role
    states: Mapping[str, Floats] = field(default_factory=dict)  # the "old" or "updated" policy
    files: int = 1  # that are pooled
    has_reference: bool = True  # or else the two sides are two states of the policy

    def noting(self, *notes: str) -> Origin:
        return replace(self, notes=(*self.notes, *notes))

    def without(self, role: str, cause: object) -> Origin:
        used = {other: name for other, name in self.used.items() if other != role}
        return replace(self.noting(not_used(self.used[role], cause)), used=used)

    def error(self, cause: object) -> ValueError:
        found = ", ".join(self.found[:40]) + (", …" if len(self.found) > 40 else "")
        where, fields = (
            (f"{self.path}: " if self.path else ""),
            (f". Fields found: {found}" if found else ""),
        )
        return ValueError(f"{where}{cause}{fields}")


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
    on_policy
        Whether the tokens are known to be draws of exactly the distribution that `logprob` scores,
        or `sampler_logprob` if there is one. `approxkl record` says so in its files.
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
    on_policy: bool = False
    origin: Origin = field(default_factory=Origin)
    padding: Padding | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        shape = to_numpy(self.logprob).shape
        if len(shape) not in (1, 2):
            raise ValueError(f"logprob must be 1-D or sequences × tokens, but its shape is {shape}")
        for name in [
            "logprob",
            "ref_logprob",
            "mask",
            "sampler_logprob",
            "exact_kl",
            "tokens",
            "text",
        ]:
            if (given := getattr(self, name)) is not None:
                is_text = name in ("tokens", "text") and not hasattr(given, "detach")
                array = np.asarray(given) if is_text else to_numpy(given)
                if array.shape != shape:
                    raise ValueError(f"logprob has shape {shape} but {name} has {array.shape}")
                self._set(
                    name, array.astype(np.float32) if "float16" in array.dtype.name else array
                )
        if self.mask is not None:
            self._set("mask", as_mask(self.mask, like=self.logprob))
            return
        sides = np.atleast_2d(self.logprob, self.ref_logprob)
        present = np.ones(sides[0].shape, bool)
        if self.origin.lengths is not None:
            present = np.arange(shape[-1]) < self.origin.lengths[:, None]
        mask, padding = infer_mask(*sides, present) if present.size else (present, None)
        self._set("mask", mask.reshape(shape))
        self._set("padding", padding)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return (
            f"<Rollouts of shape {self.logprob.shape}, in which {self.mask.sum():,} tokens count>"
        )

    def describe_token(self, index: int) -> dict[str, Any]:
        """Describe the token at a flat index, in the file's own terms."""
        at = np.unravel_index(index, self.logprob.shape)
        labels, positions = self.origin.sequences, self.origin.positions
        token = {
            "sequence": (at[0] if labels is None else labels[at[0]]) if len(at) == 2 else None,
            "position": at[-1] if positions is None else int(positions[at]),
            "logprob": self.logprob[at],
            "ref_logprob": self.ref_logprob[at],
            "token": None if self.tokens is None else self.tokens[at],
            "text": None if self.text is None else str(self.text[at]),
        }
        if isinstance(token["token"], str) and self.text is None:
            token["text"], token["token"] = token["token"], None
        return {key: _plain(value) for key, value in token.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return writable(value)
    return value.item() if isinstance(value, np.generic) else value


def place_of(token: Mapping[str, Any]) -> str:
    sequence = "" if token["sequence"] is None else f"sequence {token['sequence']}, "
    return f"{sequence}position {token['position']}"
