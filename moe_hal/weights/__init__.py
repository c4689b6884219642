"""Weight formats: the types that users hold, and the one form that kernels read."""
