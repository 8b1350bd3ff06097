from approxkl.study.figures.custom import plot_table as plot_table  # MOVED
from approxkl.study.figures.custom import plot_values as plot_values  # MOVED
