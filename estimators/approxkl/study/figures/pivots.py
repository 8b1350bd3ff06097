from approxkl.study.figures.summaries import Best as Best  # MOVED
from approxkl.study.figures.summaries import Pivot as Pivot  # MOVED
from approxkl.study.figures.summaries import name_of as name_of  # MOVED
from approxkl.study.figures.summaries import unused as unused  # MOVED
