"""A record of what eager torch does."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operations(TorchDispatchMode):
    """Record each operation and the tensors that it makes. A launch is one that is no view."""

    def __init__(self):
        super().__init__()
        self.made, self.names, self.weights = [], [], []
        self.launches, self.sizes = 0, []  # and the bytes of each tensor that those write

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.append(function.__name__)
        self.weights += [result.numel()] if function.__name__.startswith("exp2") else []
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.made += made
        if not function.is_view:
            self.launches += 1
            self.sizes += [tensor.nbytes for tensor in made]
        return result
