from approxkl.simulation.scores import error_products  # MOVED
from approxkl.simulation.scores import with_rmse_over_best as with_rmse_over_best  # MOVED

products = error_products  # MOVED
