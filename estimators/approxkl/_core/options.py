from approxkl._core.checks import AGGREGATIONS as AGGREGATIONS  # MOVED
from approxkl._core.checks import PLACEMENTS as PLACEMENTS  # MOVED
from approxkl._core.checks import WEIGHTS as WEIGHTS  # MOVED
from approxkl._core.checks import Aggregate as Aggregate  # MOVED
from approxkl._core.checks import Placement as Placement  # MOVED
from approxkl._core.checks import Weight as Weight  # MOVED
