"""Draws a layer's results."""

from pathlib import Path

from matplotlib.figure import Figure

from moe_hal.bench.contenders import OURS, OURS_QUANTIZING
from moe_hal.bench.layer import LayerResult


def draw_chart(results: list[LayerResult], title: str, path: Path) -> None:
    """A panel of bars for each token count, each on its own linear scale from zero, with the quartiles as whiskers."""
    counts = list(dict.fromkeys(result.tokens for result in results))
    size = (2 + 2.1 * len(counts), 1.4 + 0.32 * len(results) / len(counts))
    figure = Figure(figsize=size, layout="constrained")
    for axes, tokens in zip(figure.subplots(1, len(counts), sharey=True, squeeze=False)[0], counts, strict=True):
        rows = [result for result in reversed(results) if result.tokens == tokens]
        times = [1e3 * row.seconds.median for row in rows]
        whiskers = [
            [1e3 * (row.seconds.median - row.seconds.low) for row in rows],
            [1e3 * (row.seconds.high - row.seconds.median) for row in rows],
        ]
        colors = ["#1f6fb2" if row.contender in (OURS, OURS_QUANTIZING) else "#b4b9bf" for row in rows]
        bars = axes.barh([row.label for row in rows], times, xerr=whiskers, color=colors, error_kw={"linewidth": 0.8})
        axes.bar_label(bars, [f"{time:.3g}" if time < 100 else f"{time:.0f}" for time in times], padding=3, fontsize=9)
        axes.set(title=f"{tokens} token{'s' * (tokens > 1)}", xlim=(0, 1.4 * max(times)), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    figure.suptitle(f"{title}\nmedian ms for one call; shorter is faster", fontsize=11, wrap=True)
    figure.savefig(path, dpi=130)
