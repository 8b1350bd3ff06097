"""Compile several functions as one graph, since each compilation costs seconds."""


def compiled_together(library, functions, backend="inductor"):
    """Return a call that takes an input for each function, and then arguments that they all share.

    It gives the values of each, and the gradient of their sum in its input, as NumPy arrays.
    """

    def each(inputs, *shared):
        return [function(x, *shared) for function, x in zip(functions, inputs, strict=True)]

    if library.name == "jax":
        jax = library.module

        @jax.jit
        def with_gradients(inputs, *shared):
            values, back = jax.vjp(lambda inputs: each(inputs, *shared), inputs)
            return values, *back([jax.numpy.ones_like(value) for value in values])

    else:
        torch = library.module
        torch.compiler.reset()
        compiled = torch.compile(each, fullgraph=True, backend=backend)

        def with_gradients(inputs, *shared):
            inputs = [x.clone().requires_grad_() for x in inputs]
            values = compiled(inputs, *shared)
            return values, torch.autograd.grad([value.sum() for value in values], inputs)

    def call(inputs, *shared):
        return [list(map(library.numpy, arrays)) for arrays in with_gradients(inputs, *shared)]

    return call
