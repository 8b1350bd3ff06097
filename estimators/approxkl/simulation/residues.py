from approxkl.simulation.scores import without_residues as without_residues  # MOVED
