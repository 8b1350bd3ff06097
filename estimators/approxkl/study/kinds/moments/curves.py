from approxkl.study.curves import curves as curves  # MOVED
from approxkl.study.curves import exact_row as exact_row  # MOVED
from approxkl.study.grids import between as between  # MOVED
