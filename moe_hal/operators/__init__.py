"""The public operators. They check their arguments, bring them to the form that kernels read, and call an op."""
