"""Each module holds Triton kernels, and the host functions that launch them on a `Target`.

Three habits run through them all. An index is widened to 64 bits before it meets a stride. Work whose size follows the
token count lies along a grid's first axis, since the others stop at 65,535. And an argument that follows the token
count is listed in `do_not_specialize`, or Triton would compile anew when it became 1 or a multiple of 16.

A tuple of arguments that holds other tuples ends in `last=None`. Triton 3.6 loses the constants of the inner ones
unless a constant of the outer one follows them.
"""
