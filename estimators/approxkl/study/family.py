from approxkl.study.families import FAMILIES as FAMILIES  # MOVED
from approxkl.study.families import Family as Family  # MOVED
