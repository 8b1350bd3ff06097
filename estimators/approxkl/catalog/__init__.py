"""Every estimator as one kind of object, an `Estimator`.

`built_in.py` defines ours, `recipes.py` the frameworks', and `functions.py` wraps a user's.
Whatever a user passes for an estimator goes through `selection.py`.
"""
