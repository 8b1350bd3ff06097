from approxkl.simulation.jobs import stream as stream  # MOVED
from approxkl.study.kinds.moments.draws import binned_draws  # MOVED

histogram = binned_draws  # MOVED
