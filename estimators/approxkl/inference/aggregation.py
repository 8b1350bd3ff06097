from approxkl.inference.clusters import Clusters as Clusters  # MOVED
