from approxkl.plot.drawing import draw_chart  # MOVED
from approxkl.plot.drawing import figure_files as figure_files  # MOVED
from approxkl.tables.escaping import label_for as label_for  # MOVED

captioned = draw_chart  # MOVED
