from approxkl.distributions.pairing import GeneralPair as GeneralPair  # MOVED
