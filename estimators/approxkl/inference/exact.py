from approxkl.inference.intervals import exact_mean as exact_mean  # MOVED
