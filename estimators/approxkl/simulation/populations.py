from approxkl.simulation.coverage import Population as Population  # MOVED
from approxkl.simulation.coverage import population_of_pair, population_of_recording  # MOVED

of_pair, of_recording = population_of_pair, population_of_recording  # MOVED
