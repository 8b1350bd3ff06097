"""The generalised chi-squared law of a Gaussian log-ratio. For independent standard normals z,

    d = mean + Σ [b z + a (z² − 1)],

whose cumulant function is K(t) = t·mean + Σ [t²b²/(2(1 − 2ta)) − ta − ½ log(1 − 2ta)].
The moments of k1 and k2 are cumulants, E[rᵗ] is exp K(t), and P(d > 0) comes from inverting K.
"""

import decimal
import math
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from approxkl._arrays import Floats
from approxkl.distributions.base import UNKNOWN, Summary

# Within rounding of the point where E[rᵗ] diverges, as for a std of √2, call it divergent.
_AT_THE_POLE = 1e-12
# Below this a, p is so narrow along an axis that the axis's terms cancel against the mean.
_SHARP = -100.0
_MOST_STEPS = 20_000  # of the inversion, which takes a few hundred where it works


@dataclass(frozen=True)
class QuadraticForm:
    mean: float
    linear: Floats  # b
    square: Floats  # a
    is_normalised: bool = False  # whether E[r] = 1, as it is on q's own draws

    def at(self, z: Floats) -> Floats:
        """Evaluate d for each column of z."""
        terms: Floats = z * self.linear[:, None]
        if self.square.any():
            terms += (z * z - 1) * self.square[:, None]
        log_ratio = terms[0] if len(terms) == 1 else terms.sum(axis=0)
        log_ratio += self.mean
        return np.asarray(log_ratio)

    @property
    def _level(self) -> float:
        """Return the mean of d with each sharp axis held at its peak, or NaN if rounding hides it.

        Such an axis adds a(z + b/2a)² to this, a form in which nothing cancels.
        """
        a, b, is_sharp = self.square, self.linear, self.square < _SHARP
        drops = (a + b * b / (4 * a))[is_sharp]
        precision = 1 - 2 * a
        if is_sharp.any() and self.is_normalised and precision.min() > 1e-8:
            peaks = np.log(precision) / 2 + b * b / precision / (-4 * a)
            means = np.log(precision) / 2 - b * b / (2 * precision) + a
            return float(np.where(is_sharp, peaks, means).sum())
        return self.mean - float(drops.sum()) if -drops.sum() < 1e8 else math.nan

    def k1(self) -> Summary:
        return Summary(0.0 - self.mean, self._variance, self.prob_positive())

    def k2(self) -> Summary:
        a, b = self.square, self.linear
        mean, second = np.float64(self.mean), np.float64(self._variance)  # whose powers may be inf
        third, fourth = (6 * a * b**2 + 8 * a**3).sum(), (48 * a**2 * (b**2 + a**2)).sum()
        variance = fourth / 4 + second**2 / 2 + mean * third + mean**2 * second
        expected = float(second + mean**2) / 2
        return Summary(expected, math.inf if np.isnan(variance) else float(variance), 0.0)

    def k3(self) -> Summary:
        return Summary(*self._ratio_moments(minus_log=True), 0.0)

    def ratio(self) -> Summary:
        if math.isnan(self._level):
            return UNKNOWN
        return Summary(*self._ratio_moments(minus_log=False), math.nan)

    @property
    def _variance(self) -> float:
        return float((self.linear**2 + 2 * self.square**2).sum())

    def _ratio_moments(self, minus_log: bool) -> tuple[float, float]:
        """Return the mean and variance of r − 1, or of r − 1 − d.

        For a close pair these are tiny differences of terms near 1, so they are worked in as many
        decimal digits as the cancellation takes.
        """
        if 1 - 2 * self.square.max() <= 0:
            return math.inf, math.inf
        size = max(np.abs(self.linear).max(), np.abs(self.square).max(), 1e-150)
        digits = 40 + int(4 * abs(math.log10(size)))
        with decimal.localcontext(decimal.Context(prec=digits, traps=[])):
            axes = zip(self.square, self.linear, strict=True)
            terms = [(Decimal(a), Decimal(b) ** 2) for a, b in axes]
            mean, level = Decimal(self.mean), self._level
            if not math.isnan(level):
                mean = sum((a + bb / (4 * a) for a, bb in terms if a < _SHARP), Decimal(level))

            def mean_of_power(t: int) -> Decimal:
                exponent = sum((t * t * bb / (2 - 4 * t * a) - t * a for a, bb in terms), t * mean)
                return exponent.exp() / Decimal(math.prod(1 - 2 * t * a for a, _ in terms)).sqrt()

            ratio = mean_of_power(1)
            expected = float(ratio - 1 - mean if minus_log else ratio - 1)
            if 1 - 4 * self.square.max() <= _AT_THE_POLE:
                return expected, math.inf
            variance = mean_of_power(2) - ratio**2
            if minus_log:  # Cov(r, d) = E[r] (K′(1) − mean)
                shift = sum(
                    2 * a * a / (1 - 2 * a) + bb * (1 - a) / (1 - 2 * a) ** 2 for a, bb in terms
                )
                variance += sum(bb + 2 * a * a for a, bb in terms) - 2 * ratio * shift
            return expected, math.inf if variance.is_nan() else max(0.0, float(variance))

    def prob_positive(self) -> float:
        """Return P(d > 0), which is the chance that k1 is negative."""
        scale = max(np.abs(self.linear).max(), np.abs(self.square).max())
        if scale == 0:
            return float(self.mean > 0)
        a, b, level = self.square / scale, self.linear / scale, self._level / scale
        is_sharp = self.square < _SHARP
        if math.isnan(level):
            return math.nan
        if a.size > 1:
            return _prob_positive_by_inversion(a, b, level, is_sharp)
        if is_sharp[0]:
            return _prob_within(abs(b[0] / (2 * a[0])), math.sqrt(max(level, 0) / -a[0]))
        return _prob_positive_in_one_dimension(a[0], abs(b[0]), level - a[0])


def _above(z: float) -> float:
    """Return a standard normal's upper tail."""
    return math.erfc(z / math.sqrt(2)) / 2


def _prob_within(centre: float, reach: float) -> float:
    """Return P(|z − centre| < reach)."""
    if reach < 1e-6:  # the two tails would cancel
        return 2 * reach * math.exp(-centre * centre / 2) / math.sqrt(2 * math.pi)
    return _above(centre - reach) - _above(centre + reach)


def _prob_positive_in_one_dimension(a: float, b: float, c: float) -> float:
    """Return P(az² + bz + c > 0) for b ≥ 0."""
    if a == 0:
        return _above(-c / b)
    discriminant = b * b - 4 * a * c
    if discriminant <= 0:
        return float(a > 0)
    half = -(b + math.sqrt(discriminant)) / 2  # the form of the roots that does not cancel
    low, high = sorted((half / a, c / half))
    return _above(high) + _above(-low) if a > 0 else _above(low) - _above(high)


def _prob_positive_by_inversion(a: Floats, b: Floats, level: float, is_sharp: Floats) -> float:
    """Return P(d > 0) = ∫ exp(g(t)) dt / 2πi, where g(t) = K(t) − log t.

    On the usual vertical line the integrand oscillates and may hardly decay. On the path of
    steepest descent from g's saddle, g(t(u)) = g(saddle) − u²/2, it is a smooth bell in u.
    """
    from scipy import integrate, optimize

    def slope(t: complex) -> complex:
        gap = 1 - 2 * t * a
        soft = 2 * t * a**2 / gap + t * b**2 * (1 - t * a) / gap**2
        sharp = a / gap + b**2 / (4 * a * gap**2)
        return complex(level + np.where(is_sharp, sharp, soft).sum() - 1 / t)

    far = 1e100 if is_sharp.any() else 1e15
    high = min(far, (1 - 1e-14) / (2 * a.max())) if a.max() > 0 else far
    if slope(high).real <= 0:
        return 0.0
    root = optimize.brentq(lambda s: slope(math.exp(s)).real, -700, math.log(high), xtol=1e-14)
    saddle = math.exp(root)
    gap = 1 - 2 * saddle * a
    terms = np.where(is_sharp, b**2 / (4 * a * gap), saddle * b**2 / (2 * gap) - a)
    peak = saddle * level + (saddle * terms - np.log(gap) / 2).sum()
    if peak < -745:
        return 0.0
    step = 1 / math.sqrt((2 * a**2 / gap**2 + b**2 / gap**3).sum() + saddle**-2)

    def path(u: float, state: Floats) -> Floats:
        velocity = 1j * step if u == 0 else -u / slope(state[0])
        return np.array([velocity, math.exp(-u * u / 2) * velocity.imag])

    start = 1e-4
    first = np.array([saddle + 1j * step * start, step * start])
    solver = integrate.RK45(path, start, first, 9, rtol=1e-9, atol=1e-12 * step)
    for _ in range(_MOST_STEPS):
        if solver.step() is not None:  # it failed
            break
        if solver.status == "finished":
            return min(1.0, float(math.exp(peak) / saddle * solver.y[1].real / math.pi))
    return math.nan
