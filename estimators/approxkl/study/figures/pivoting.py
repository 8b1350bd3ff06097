from approxkl.study.figures.custom import latex_table as latex_table  # MOVED
