"""Each kernel in plain PyTorch: the specification, the oracle of the tests, and the stand-in for missing kernels."""
