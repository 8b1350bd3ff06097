from approxkl.inference.clusters import Labels as Labels  # MOVED
from approxkl.inference.clusters import numbered as numbered  # MOVED
