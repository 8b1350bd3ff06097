from approxkl.study.figures.results import matching as matching  # MOVED
from approxkl.study.figures.results import selected as selected  # MOVED
