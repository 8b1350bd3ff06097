"""Monte Carlo estimators of KL divergence, measured against exact answers.

Everywhere, q is the distribution that was sampled and p the other one, the sampled side comes
first, and the target is KL(q‖p) in nats. Start with `estimators.py`.
"""

import lazy_loader

__version__ = "0.1.0"

# The public names are in __init__.pyi. Each loads on first use, so importing costs nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
