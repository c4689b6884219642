"""The `moe-hal` command, which here also fails unless every way of doing a GEMM ran in the interpreter."""

import sys

from moe_hal.cli import main
from moe_hal_cuda.interpreter import Interpreter
from moe_hal_cuda.tilings import TILE_ROWS

unseen = {"round_kernel", "persistent", "split", "FP8 by FP8", *TILE_ROWS}
launch = Interpreter.launch


def watched(interpreter, kernel, grid, *arguments, **options):
    launch(interpreter, kernel, grid, *arguments, **options)
    unseen.discard(kernel.fn.__name__)
    if variant := options.get("V"):
        splits = arguments[kernel.arg_names.index("splits")]
        ways = {"persistent": variant.persistent, "split": splits > 1, "FP8 by FP8": variant.multiplies_fp8}
        unseen.difference_update([variant.rows], filter(ways.get, ways))


if __name__ == "__main__":
    Interpreter.launch = watched
    try:
        main()
    except SystemExit as ending:
        if ending.code:
            raise
    if unseen:
        sys.exit(f"these kernels and heights of tile never ran: {unseen}")
