from approxkl.plot.style import Labels as Labels  # MOVED
