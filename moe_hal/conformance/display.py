"""What a run prints: its progress, each failure, and the table of kernels."""

from collections import Counter

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from moe_hal.conformance.kit.calls import INTEGER
from moe_hal.conformance.kit.inputs import FLOAT_DTYPES, dtype_name
from moe_hal.conformance.results import Case, Cell, Results

# One fault can fail hundreds of cases. The report lists them all.
FAILURES_SHOWN = 10

_STYLES = {"pass": "green", "fail": "bold red", "partial": "yellow", "stand-in": "yellow"}


class Display:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self.progress = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self.progress.add_task("collecting cases", total=None)
        self._topic, self._begun, self._total = "", 0, 0

    def heading(self, results: Results) -> None:
        backend, size = results.backend, results.settings.size
        assert backend is not None and size is not None
        detail = f" ({backend.kernels.detail})" if backend.kernels.detail else ""
        where = "EMULATED on the CPU" if backend.emulated else f"on {backend.device}"
        self._console.print(f"Backend {backend.name}{detail}, {where}, {size.value} cases", style="bold")

    def expect(self, total: int) -> None:
        self._total = total
        self.progress.update(self._task, total=total)

    def begin(self, case: Case) -> None:
        self.progress.update(self._task, completed=self._begun, description=case.name)
        if case.topic != self._topic and not self._console.is_terminal:
            self._console.print(f"[{self._begun}/{self._total}] {case.topic}")
        self._topic, self._begun = case.topic, self._begun + 1

    def summary(self, results: Results) -> None:
        for case in results.failures[:FAILURES_SHOWN]:
            self._console.print(f"\nFAILED {case.name}", style="bold red")
            self._console.print(f"{case.failure}\nown kernels: {', '.join(sorted(case.own_kernels)) or 'none'}")
            self._console.print(f"repeat: {results.settings.command_for(case.name)}")
        if len(results.failures) > FAILURES_SHOWN:
            self._console.print(f"\n{len(results.failures) - FAILURES_SHOWN} more failed; --report lists them all.")
        if results.cases:
            self._console.print(_kernel_table(results))
            for reason, count in Counter(case.skipped for case in results.cases if case.skipped).items():
                self._console.print(f"{count} skipped: {reason}")
            counts = ", ".join(f"{count} {outcome}" for outcome, count in results.counts().items())
            self._console.print(f"{counts}, in {sum(case.seconds for case in results.cases):.0f} s")
        if objections := results.objections():
            self._console.print(f"FAIL: {'; '.join(objections)}", style="bold red")
        elif results.counts()["stand-in"]:
            self._console.print("PASS for the backend's own kernels; the reference stood in for others", style="yellow")
        else:
            self._console.print("PASS", style="bold green")


def _kernel_table(results: Results) -> Table:
    columns = [*map(dtype_name, FLOAT_DTYPES), INTEGER]
    table = Table("kernel", *columns, box=box.SIMPLE_HEAD)
    for row, cells in results.table().items():
        table.add_row(row, *(_cell_text(cells[column]) if column in cells else "" for column in columns))
    return table


def _cell_text(cell: Cell) -> Text:
    words = {
        "pass": f"pass {cell.passed}",
        "fail": f"FAIL {cell.failed}/{cell.failed + cell.passed}",
        "partial": f"pass {cell.passed}, stand-in {cell.stand_in}",
    }
    return Text(words.get(cell.status, cell.status), style=_STYLES.get(cell.status, "dim"))
