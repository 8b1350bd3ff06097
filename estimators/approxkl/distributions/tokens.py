from approxkl.distributions.markov import Tokens as Tokens  # MOVED
