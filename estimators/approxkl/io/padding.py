from approxkl.io.rollouts import is_scored as is_scored  # MOVED
