from approxkl.simulation.batches import simulate as simulate  # MOVED
