from approxkl.catalog.auto import t_quantile as t_quantile  # MOVED
