"""The `moe-hal` command, with one file for each subcommand."""

import typer

from moe_hal.cli import bench, build, conform, evaluate, generate, gpu_check, info, quantize, serve

app = typer.Typer(
    help="Mixture-of-Experts operators for PyTorch, served by pluggable backends.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(info.info, generate.generate, evaluate.evaluate, quantize.quantize),
    *(conform.conform, bench.bench, gpu_check.gpu_check, build.build),
):
    app.command()(command)
app.command(context_settings=serve.CONTEXT_SETTINGS)(serve.serve)


def main() -> None:
    app(prog_name="moe-hal")
