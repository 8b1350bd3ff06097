"""A weighted mixture of distributions, of any families."""

from collections.abc import Sequence

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl.distributions.base import Distribution, Outline, Seed, Shape, Space


class Mixture(Distribution):
    components: tuple[Distribution, ...]
    weights: Floats

    def __init__(self, components: Sequence[Distribution], weights: Array) -> None:
        weights = np.array(weights, float)
        if weights.shape != (len(components),):
            raise ValueError(f"give one weight for each of the {len(components)} components")
        if not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
            raise ValueError("weights must be 0 or more, and not all 0")
        spaces = {one._space for one in components}
        if len(spaces) > 1 or None in spaces:
            raise ValueError("the components must have outcomes of one shape, all discrete or none")
        kept = tuple(one for one, weight in zip(components, weights, strict=True) if weight)
        self._freeze(
            components=kept, weights=weights[weights > 0] / weights.sum(), _space=spaces.pop()
        )
        self._freeze(_is_known_normalised=all(one._is_known_normalised for one in kept))

    def sample(self, shape: Shape = (), *, rng: Seed = None) -> Floats:
        assert isinstance(self._space, Space)
        rng = np.random.default_rng(rng)
        which = np.asarray(rng.choice(len(self.components), shape, p=self.weights))
        draws = np.empty(which.shape + self._space.shape)
        for index, one in enumerate(self.components):
            if count := int((which == index).sum()):
                draws[which == index] = to_numpy(one.sample((count,), rng=rng))
        return draws

    def logprob(self, x: Array) -> Floats:
        parts = zip(self.components, np.log(self.weights), strict=True)
        return np.asarray(np.logaddexp.reduce([one._logprob_anywhere(x) + w for one, w in parts]))

    def _outline(self) -> Outline:
        # Each component brings its own landmarks, however little weight it has.
        parts = [one._outline() for one in self.components]
        return Outline(
            np.unique(np.concatenate([part.landmarks for part in parts])),
            tuple(dict.fromkeys(support for part in parts for support in part.supports)),
            all(part.is_complete for part in parts),
        )
