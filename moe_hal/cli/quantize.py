"""`moe-hal quantize`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from moe_hal.cli.common import Dtype, fail, out, reporting_errors, require_transformers
from moe_hal.cli.generate import (
    GroupSizeOption,
    ModelOption,
    Quantization,
    QuantizeDenseOption,
    QuantizeTiedOption,
    ZeroPointsOption,
    dense_recipe,
    describe_sizes,
)


def quantize(
    model: ModelOption,
    output: Annotated[Path, typer.Option(help="A new or empty folder.")],
    format: Annotated[
        Quantization | None,
        typer.Option("--format", "--quantize", help="For the experts. Leave it out for another library's codes."),
    ] = None,
    group_size: GroupSizeOption = None,
    zero_points: ZeroPointsOption = False,
    quantize_dense: QuantizeDenseOption = None,
    quantize_tied: QuantizeTiedOption = False,
    dtype: Annotated[Dtype | None, typer.Option(help="For what stays in floats. Left out, the checkpoint's.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    shard_size: Annotated[int, typer.Option(min=1, help="The largest file in MB, unless one tensor is larger.")] = 5000,
) -> None:
    """Quantise a model, or convert another library's quantised one, and write it to a folder."""
    if format is None and (group_size is not None or zero_points):
        fail("--group-size and --zero-points need --format")
    recipe = {"format": format.value, "group_size": group_size, "zero_points": zero_points} if format else None
    dense = dense_recipe(quantize_dense, quantize_tied)
    require_transformers("moe-hal quantize")
    # Imported here, since transformers is optional and takes seconds to import.
    from moe_hal.integrations.transformers import dense_bytes, expert_bytes
    from moe_hal.integrations.transformers.checkpoint_writing import write_quantized

    with reporting_errors(), _unwinding_on_sigterm():
        output, float_type = output.expanduser(), dtype.torch_dtype if dtype else None
        network = write_quantized(model, output, recipe, dense, float_type, revision, shard_size * 10**6)
        size = sum(file.stat().st_size for file in output.iterdir() if file.is_file())
        out.print(f"experts: {describe_sizes(expert_bytes(network))}")
        out.print(f"dense:   {describe_sizes(dense_bytes(network))}")
        out.print(f"wrote {size / 2**20:.1f} MiB to {output}", soft_wrap=True)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that a job which is stopped removes what it has half written, as it does on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():  # No other may set a handler.
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
