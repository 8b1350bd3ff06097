"""Distributions, and what is exactly true of an estimator on a pair of them.

`exact` has the public functions. Each asks `pairing.pair_of` for a `base.Pair`, which has closed
forms if all sides are `gaussian`, `categorical` or `markov`, and otherwise turns to `quadrature`.
"""
