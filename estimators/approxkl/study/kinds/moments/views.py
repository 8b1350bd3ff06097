from approxkl.study.kinds.moments import FIGURES as VIEWS  # noqa: F401  # MOVED
