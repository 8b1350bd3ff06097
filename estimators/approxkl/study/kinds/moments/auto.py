from approxkl.study.kinds.intervals import summary as summary  # MOVED
from approxkl.study.kinds.intervals import with_ratios as compared  # noqa: F401  # MOVED
