from approxkl.inference.estimation import LOOSE_END as LOOSE_END  # MOVED
from approxkl.inference.estimation import Estimate as Estimate  # MOVED
from approxkl.inference.estimation import headline as headline  # MOVED
from approxkl.inference.estimation import is_loose as is_loose  # MOVED
