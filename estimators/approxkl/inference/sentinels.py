from approxkl.inference.inputs import is_sentinel as is_sentinel  # MOVED
