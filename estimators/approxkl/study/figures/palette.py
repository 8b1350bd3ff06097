from approxkl.study.figures.finishing import looks_for as looks_for  # MOVED
