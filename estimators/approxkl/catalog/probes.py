from approxkl.catalog.functions import MILD as MILD  # MOVED
from approxkl.catalog.functions import WIDE as WIDE  # MOVED
