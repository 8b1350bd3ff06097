from approxkl.top_k import kl_top_k as kl_top_k  # MOVED
