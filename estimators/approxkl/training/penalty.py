from approxkl.penalty import kl_penalty as kl_penalty  # MOVED
