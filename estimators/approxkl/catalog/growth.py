from approxkl.catalog.estimator import LogValues as LogValues  # MOVED
from approxkl.catalog.estimator import log_values as log_values  # MOVED
