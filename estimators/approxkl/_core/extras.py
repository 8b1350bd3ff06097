from approxkl._core.checks import require as require  # MOVED
