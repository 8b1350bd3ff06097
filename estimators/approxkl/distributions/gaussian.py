"""Gaussians. In coordinates y where q is standard, log r = −KL + g·y + yᵀHy − tr H.

g, H and the KL are built from differences of the parameters, never as differences of densities,
so that they keep their digits when q and p nearly coincide. A rotation then makes log r a sum over
independent axes, whose law is in `chi_squared`.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Self, TypeAlias

import numpy as np

from approxkl._arrays import Array, Floats, to_numpy
from approxkl._core import checks
from approxkl.catalog.estimator import Draws, Estimator
from approxkl.distributions.base import Distribution, Pair, Shape, Space, Summary, parameter_array
from approxkl.distributions.chi_squared import QuadraticForm
from approxkl.distributions.quadrature import Quadrature
from approxkl.estimators import k3_of

MAX_DIMENSION = 2000
_NARROW = 1e3  # how many times narrower than q an axis of p must be to need special care
_HALF_LOG_2PI = math.log(2 * math.pi) / 2


class Normal(Distribution):
    """A one-dimensional Gaussian.

    Parameters
    ----------
    mean, std
        Numbers. For vectors, use `MultivariateNormal`.

    Examples
    --------
    >>> import approxkl as akl
    >>> akl.Normal(0, 1).sample((2, 3), rng=0).shape
    (2, 3)
    """

    mean: float
    std: float
    _space = Space((), is_discrete=False)

    def __init__(self, mean: float, std: float) -> None:
        if np.ndim(mean) or np.ndim(std):
            raise ValueError(
                "mean and std must be numbers: for vectors, use MultivariateNormal(mean, std=std)"
            )
        self._freeze(mean=checks.number("mean", mean), std=checks.number("std", std, above=0))

    def _sample(self, shape: Shape, rng: np.random.Generator) -> Floats:
        return rng.normal(self.mean, self.std, shape)

    def logprob(self, x: Array) -> Floats:
        z = (to_numpy(x).astype(float) - self.mean) / self.std
        return np.asarray(-z * z / 2 - math.log(self.std) - _HALF_LOG_2PI)[()]

    def __repr__(self) -> str:
        return f"Normal({self.mean}, {self.std})"

    def _entropy(self) -> float:
        return 0.5 + _HALF_LOG_2PI + math.log(self.std)

    @np.errstate(all="ignore")
    def _pair(self, p: Self, sampler: Self) -> GaussianPair:
        shift, change = np.float64(p.mean - self.mean) / p.std, (self.std - p.std) / p.std
        is_close = abs(change) < 0.5
        log_scale = math.log1p(change) if is_close else math.log(self.std) - math.log(p.std)
        stretch = (sampler.std - self.std) / self.std
        return _under_sampler(
            (self, p, sampler),
            kl=float(k3_of(np.float64(2 * log_scale)) + shift * shift) / 2,
            gradient=np.array([shift * (self.std / p.std)]),
            curvature=np.array([[-change * (2 + change) / 2]]),
            offset=np.array([(sampler.mean - self.mean) / self.std]),
            factor=np.array([[sampler.std / self.std]]),
            widening=np.array([[stretch * (2 + stretch)]]),
        )

    def _parameters(self) -> tuple[Array, ...]:
        return self.mean, self.std


class MultivariateNormal(Distribution):
    """A Gaussian over vectors. Outcomes lie along the last axis.

    Parameters
    ----------
    mean
        A vector.
    cov
        A positive definite matrix.
    std
        In place of `cov`, for a diagonal Gaussian such as PPO's usual policy: a standard deviation
        for each coordinate, or one for all.

    Examples
    --------
    >>> import approxkl as akl
    >>> old, new = (akl.MultivariateNormal(mean, std=[1, 2]) for mean in ([0, 0], [1, 2]))
    >>> akl.kl(old, new)
    1.0
    """

    mean: Floats
    cov: Floats
    _factor: Floats  # Cholesky's

    def __init__(self, mean: Array, cov: Array = None, *, std: Array = None) -> None:
        if (cov is None) == (std is None):
            raise ValueError("give either cov, or std for a diagonal Gaussian")
        mean = parameter_array("mean", mean, 1)
        size = checks.count("the dimension", mean.size, most=MAX_DIMENSION)
        cov = parameter_array("cov", cov, 2) if std is None else np.diag(_variances(std, size))
        if cov.shape != (size, size):
            raise ValueError(
                f"cov must be {size} × {size} to match mean, but its shape is {cov.shape}"
            )
        if not (np.isfinite(mean).all() and np.isfinite(cov).all()):
            raise ValueError("mean and cov must be finite")
        cov, factor = _factorised(cov)
        self._freeze(mean=mean, cov=cov, _factor=factor, _space=Space((size,), is_discrete=False))

    def _sample(self, shape: Shape, rng: np.random.Generator) -> Floats:
        z = rng.standard_normal((*shape, self.mean.size))
        return np.asarray(self.mean + z @ self._factor.T)

    def logprob(self, x: Array) -> Floats:
        x = to_numpy(x)
        if x.shape[-1:] != self.mean.shape:
            raise ValueError(f"x has shape {x.shape}, but its last axis must be {self.mean.size}")
        z = self._whiten((x - self.mean).reshape(-1, self.mean.size).T)
        squares = (z * z).sum(axis=0).reshape(x.shape[:-1])
        return np.asarray((self.mean.size - squares) / 2 - self._entropy())[()]

    def __repr__(self) -> str:
        mean, cov = (np.array2string(v, separator=", ", threshold=8) for v in (self.mean, self.cov))
        return f"MultivariateNormal({mean}, {' '.join(cov.split())})"

    def _whiten(self, columns: Floats) -> Floats:
        from scipy.linalg import solve_triangular

        return solve_triangular(self._factor, columns, lower=True, check_finite=False)

    def _entropy(self) -> float:
        return float((0.5 + _HALF_LOG_2PI + np.log(self._factor.diagonal())).sum())

    @np.errstate(all="ignore")
    def _pair(self, p: Self, sampler: Self) -> GaussianPair:
        shift, relative = p._whiten(p.mean - self.mean), p._whiten(self._factor)
        # q's covariance less the identity, in coordinates where p is standard.
        change = p._whiten(p._whiten(self.cov - p.cov).T)
        scale_part = change.trace() - 2 * np.log(relative.diagonal()).sum()
        if np.abs(change).max() < 0.5:  # those two terms cancel, and k3's series does not
            eigenvalues = np.linalg.eigvalsh(change)
            if eigenvalues.min() > -0.5:
                scale_part = k3_of(np.log1p(eigenvalues)).sum()
        kl = float(scale_part + (shift * shift).sum()) / 2
        if sampler is self and np.abs(relative).max() > _NARROW and math.isfinite(kl):
            # The eigenvalues of RᵀR would be lost beside the largest. R's singular values are not.
            left, scales, _ = np.linalg.svd(relative)
            linear, square = np.abs(scales * (left.T @ shift)), (1 - scales) * (1 + scales) / 2
            form = QuadraticForm(-kl, linear, square, is_normalised=True)
            return GaussianPair((self, p, sampler), kl, form)
        return _under_sampler(
            (self, p, sampler),
            kl=kl,
            gradient=relative.T @ shift,
            curvature=self._whiten(p._whiten(p.cov - self.cov).T) @ relative / 2,
            offset=self._whiten(sampler.mean - self.mean),
            factor=np.eye(shift.size) if sampler is self else self._whiten(sampler._factor),
            widening=self._whiten(self._whiten(sampler.cov - self.cov).T),
        )

    def _parameters(self) -> tuple[Array, ...]:
        return self.mean, self.cov


def _variances(std: Array, size: int) -> Floats:
    stds = parameter_array("std", std if np.ndim(std) else [std] * size, 1)
    if stds.size != size:
        raise ValueError(f"mean has {size} numbers but std has {stds.size}: make the sizes equal")
    return np.square([checks.number("std", one, above=0) for one in stds])


def _factorised(cov: Floats) -> tuple[Floats, Floats]:
    """Return a covariance matrix made exactly symmetric, and its Cholesky factor."""
    stds = np.sqrt(np.abs(cov.diagonal()))
    if (np.abs(cov - cov.T) > 1e-6 * np.outer(stds, stds)).any():
        raise ValueError("cov must be symmetric: make each cov[i][j] equal to cov[j][i]")
    cov = (cov + cov.T) / 2
    with suppress(np.linalg.LinAlgError):
        factor = np.linalg.cholesky(cov)
        if not (factor.diagonal() < 2e-8 * stds).any():  # or it is singular, but for rounding
            return cov, factor
    raise ValueError("cov must be positive definite: raise its diagonal or weaken its correlations")


Gaussian: TypeAlias = Normal | MultivariateNormal
Sides: TypeAlias = tuple[Gaussian, Gaussian, Gaussian]  # q, p and the sampler


class GaussianPair(Pair):
    """Its `form` is log r in terms of the standard normals z that make one draw."""

    q: Gaussian
    p: Gaussian
    sampler: Gaussian

    def __init__(
        self, sides: Sides, kl: float, form: QuadraticForm, to_y: tuple[Floats, ...] = ()
    ) -> None:
        super().__init__(*sides)
        self.kl, self.form, self.width = kl, form, form.linear.size
        self._to_y = to_y  # y = offset + matrix @ z; on q's own draws, |y| = |z| needs neither

    def draw(self, rng: np.random.Generator, size: int, logprobs: bool) -> Draws:
        y = z = standard_normals(rng, size * self.width).reshape(self.width, size)
        log_ratio = self.form.at(z)
        if not logprobs:
            return Draws(log_ratio)
        if self._to_y:
            offset, matrix = self._to_y
            y = offset[:, None] + matrix @ z
        logprob = -(y * y).sum(axis=0) / 2 - (self.q._entropy() - self.width / 2)
        return Draws(log_ratio, (logprob, logprob + log_ratio))

    @np.errstate(all="ignore")
    def closed_form(self, name: str) -> Summary | None:
        form = self.form
        formulas = {"k1": form.k1, "k2": form.k2, "k3": form.k3, "ratio": form.ratio}
        if name not in formulas:
            return None
        own_means = {"k1": self.kl, "k3": self.kl, "ratio": 0.0}  # known without the rounding
        if form.is_normalised and name in own_means:
            return formulas[name]()._replace(mean=own_means[name])
        return formulas[name]()

    def integrate(self, estimator: Estimator) -> Summary | None:
        form = self.form
        if self.width == 1:
            sides = map(_as_normal, (self.sampler, self.q, self.p))
            return Quadrature.of(*sides).summary(estimator)
        if estimator.reads == "log-ratio" and form.is_normalised and not form.square.any():
            # For a mean shift, the log-ratio depends on one direction alone.
            q, p = Normal(0, 1), Normal(float(np.linalg.norm(form.linear)), 1)
            return Quadrature.of(q, q, p).summary(estimator)
        return None


def _as_normal(side: Gaussian) -> Normal:
    return side if isinstance(side, Normal) else Normal(side.mean[0], side._factor[0, 0])


def _under_sampler(
    sides: Sides,
    *,
    kl: float,
    gradient: Floats,
    curvature: Floats,
    offset: Floats,
    factor: Floats,
    widening: Floats,
) -> GaussianPair:
    """Make the pair from g and H, and from where the sampler's draws lie.

    Those are y = offset + factor @ z, whose covariance is I + widening.
    """
    if not (math.isfinite(kl) and np.isfinite(curvature).all() and np.isfinite(factor).all()):
        raise ValueError(
            "q and p are too far apart for float64: bring their means or scales closer"
        )
    curvature = (curvature + curvature.T) / 2
    mean = -kl + (gradient + curvature @ offset) @ offset + (curvature * widening).sum()
    slope, square = gradient + 2 * curvature @ offset, factor.T @ curvature @ factor
    if np.count_nonzero(square) == np.count_nonzero(square.diagonal()):
        eigenvalues, rotation = square.diagonal().copy(), np.eye(len(square))
    else:
        eigenvalues, rotation = np.linalg.eigh(square)
        # LAPACK may flip an axis. Fixing its sign gives every machine the same draws.
        rotation *= np.copysign(1, rotation.T @ factor.T @ slope)
    matrix = factor @ rotation
    is_own = not (offset.any() or widening.any())
    form = QuadraticForm(float(mean), matrix.T @ slope, eigenvalues, is_normalised=is_own)
    return GaussianPair(sides, kl, form, () if is_own else (offset, matrix))


def standard_normals(rng: np.random.Generator, size: int) -> Floats:
    """Draw by Box and Muller's method, which vectorises and so is twice as fast as NumPy's own.

    The radius comes from a 53-bit uniform, so it reaches 8.5. The rest is float32, which moves a
    moment by under 1e-6: below the Monte Carlo error of the largest run allowed.
    """
    half = (size + 1) // 2
    normals = np.empty((2, half))
    radius = np.empty(half, np.float32)
    np.subtract(1, rng.random(out=normals[0]), out=radius, casting="same_kind")
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    angle = rng.bit_generator.random_raw((half + 1) // 2).view(np.int32)[:half].astype(np.float32)
    angle *= np.float32(math.pi / 2**31)
    np.multiply(radius, np.sin(angle), out=normals[1])
    np.multiply(radius, np.cos(angle, out=angle), out=normals[0])
    return normals.ravel()[:size]
