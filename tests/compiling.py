"""Ways to compile less often, since compiling takes most of these tests' time."""


def in_one_piece(library, function):
    """Jit for jax, which would otherwise compile each operation apart, for each new shape."""
    return library.compile(function) if library.name == "jax" else function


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
        from torch._inductor import config

        config.cpp.vec_isa_ok = True  # or it builds a trial program for each ISA
        compiled = torch.compile(each, fullgraph=True, backend=backend)

        def with_gradients(inputs, *shared):
            inputs = [x.clone().requires_grad_() for x in inputs]
            values = compiled(inputs, *shared)
            return values, torch.autograd.grad([value.sum() for value in values], inputs)

    def call(inputs, *shared):
        return [list(map(library.numpy, arrays)) for arrays in with_gradients(inputs, *shared)]

    return call
