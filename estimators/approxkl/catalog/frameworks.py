from approxkl.catalog.recipes import DEFAULTS as DEFAULTS  # MOVED
from approxkl.catalog.recipes import RECIPES as RECIPES  # MOVED
from approxkl.catalog.recipes import placed as placed  # MOVED
from approxkl.catalog.recipes import recipe as recipe  # MOVED
