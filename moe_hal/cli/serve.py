"""`moe-hal serve`."""

from typing import Annotated

import typer

from moe_hal.backend.selection import get_backend
from moe_hal.cli.common import fail, reporting_errors, require_transformers
from moe_hal.cli.cpu_experts import CpuExpertsOption, layer_count
from moe_hal.cli.generate import QuantizeActivationsOption

# What is not an option of ours goes to transformers.
CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def serve(
    context: typer.Context,
    backend: Annotated[
        str | None, typer.Option(help="A backend from 'moe-hal info'. Left out, it follows each model's device.")
    ] = None,
    quantize_activations: QuantizeActivationsOption = False,
    cpu_experts: CpuExpertsOption = None,
) -> None:
    """Run 'transformers serve' with experts on moe_hal. It takes that command's model and options too."""
    layers = layer_count(cpu_experts)
    require_transformers("moe-hal serve")
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        fail("moe-hal serve needs a web server; install it with: pip install 'moe-hal[serve]'")
    try:
        from moe_hal.integrations.transformers import serving
    except ImportError as error:
        fail(f"moe-hal serve needs transformers 5.27; install it with: pip install 'moe-hal[serve]' ({error})")
    with reporting_errors():
        if backend is not None:
            get_backend(backend)
        serving.serve(context.args, serving.Options(backend, quantize_activations, layers))
