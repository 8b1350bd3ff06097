"""From stretches of logits to the arrays of a recording, with the checks that those must pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from approxkl._arrays import Floats, to_numpy
from approxkl.distributions.condensed import Histogram, Outcomes, condensed
from approxkl.distributions.fidelity import Errors, compared, errors_of
from approxkl.io.models import Model
from approxkl.io.rollouts import OUTCOME_FIELDS
from approxkl.io.sampling import Softmax, Stretch, check_cache, scores_of

Arrays: TypeAlias = dict[str, Floats]  # of one recording, by their names in its file

_SCORES = "logprob", "ref_logprob", "exact_kl"
# Positions at which the condensed spreads are checked: of a whole recording, and of a short one.
_CHECKED, _FEWEST_CHECKED = 256, 16


@dataclass
class _Kept:
    """What is kept for one reference."""

    model: Model
    arrays: Arrays = field(default_factory=dict)
    moments: list[Floats] = field(default_factory=list)  # at the positions that were checked
    whole: dict[int, Floats] = field(default_factory=dict)  # both distributions, by prompt


class Recorder:
    def __init__(
        self, models: list[Model], shape: tuple[int, int], completions: int, distributions: int
    ) -> None:
        self.policy, self.references = models[0], [_Kept(model) for model in models[1:]]
        self.completions, self.distributions = completions, distributions
        self.mask, self.tokens = np.zeros(shape, bool), np.zeros(shape, np.int32)
        self.seen, self.rng = 0, np.random.default_rng(0)  # which chooses positions, and no token

    def add(self, stretch: Stretch) -> None:
        at = stretch.rows, stretch.positions
        self.mask[at], self.tokens[at] = True, to_numpy(stretch.tokens)
        chance = self.rng.random(stretch.rows.size)
        self.seen += chance.size
        is_checked = chance < max(_CHECKED / self.mask.size, _FEWEST_CHECKED / self.seen)
        # A prompt keeps one position of its first completion, each as likely as another.
        prompt, completion = np.divmod(stretch.rows, self.completions)
        is_whole = (prompt < self.distributions) & (completion == 0)
        is_whole &= chance * (stretch.positions + 1) < 1

        logits = next(stretch.logits)
        for kept, ref_logits in zip(self.references, stretch.logits, strict=True):
            scores = scores_of(stretch.tokens, logits, ref_logits)
            _require_numbers(self.policy, scores.logprob)
            _require_numbers(kept.model, scores.ref_logprob)
            outcomes = condensed(scores.histogram)
            found = {name: getattr(scores, name).astype(np.float32) for name in _SCORES}
            for name, values in (found | dict(zip(OUTCOME_FIELDS, outcomes, strict=True))).items():
                if name not in kept.arrays:
                    kept.arrays[name] = np.zeros(self.mask.shape + values.shape[1:], values.dtype)
                kept.arrays[name][at] = values
            if is_checked.any():
                fine = Histogram(*(array[is_checked] for array in scores.histogram))
                kept.moments.append(compared(fine, Outcomes(*(x[is_checked] for x in outcomes))))
            for place in np.flatnonzero(is_whole):
                sides = [to_numpy(side[place].log_softmax(0)) for side in (logits, ref_logits)]
                kept.whole[prompt[place]] = np.array(sides, np.float16)

    def check(self, batch: Floats, prompts: list[list[int]], softmax: Softmax) -> None:
        """Check a batch's longest completion; or of several, the one that had most padding."""
        row = batch[-1 - self.mask[batch[::-1]].sum(axis=1).argmax()]
        at = row, self.mask[row]
        ids = prompts[row] + self.tokens[at].tolist()
        check_cache(self.policy, ids, self.references[0].arrays["logprob"][at], softmax)
        for kept in self.references:
            check_cache(kept.model, ids, kept.arrays["ref_logprob"][at], softmax)

    def finished(self, decode: Callable[[list[int]], str]) -> Iterator[Arrays]:
        """Yield each reference's recording."""
        distinct, inverse = np.unique(self.tokens, return_inverse=True)
        spelled = np.array([decode([token]) for token in distinct.tolist()])
        text = np.where(self.mask, spelled[inverse].reshape(self.mask.shape), "")
        for kept in self.references:
            arrays = kept.arrays | {"tokens": self.tokens, "mask": self.mask, "text": text}
            outcomes = Outcomes(*(arrays[name][self.mask] for name in OUTCOME_FIELDS))
            moments = np.concatenate(kept.moments, axis=-1)
            errors = errors_of(arrays["exact_kl"][self.mask], outcomes, moments)
            if not errors.are_small:  # the rest still serves an audit
                arrays = {name: one for name, one in arrays.items() if name not in OUTCOME_FIELDS}
            if kept.whole:
                arrays["next_token_logprobs"] = np.array(
                    [kept.whole[i] for i in sorted(kept.whole)]
                )
            yield arrays | {"condensing_errors": np.array(errors)}


def _require_numbers(model: Model, logprob: Floats) -> None:
    if np.isnan(logprob).any():
        raise ValueError(
            f"{model.name} gives logits that are NaN or infinite, as when float16 overflows, so "
            "nothing was recorded"
        )


def condensing_note(arrays: Arrays) -> str:
    errors = Errors(*arrays["condensing_errors"])
    use = "it is also a real pair" if errors.are_small else "that is too much for a real pair"
    return (
        f"condensing its distributions moved the KL by {errors.kl:.2%} and no spread by over "
        f"{errors.spread:.2%}, so {use}"
    )
