"""What a run found: each case's outcome, and from those each kernel's."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from moe_hal.backend.contract import BASIC_KERNELS, FUSED_KERNELS
from moe_hal.backend.selection import Backend
from moe_hal.conformance.kit.calls import KernelCall
from moe_hal.conformance.kit.inputs import FLOAT_DTYPES, dtype_name
from moe_hal.conformance.settings import Settings
from moe_hal.weights.formats import FORMATS

OUTCOMES = ("passed", "failed", "stand-in", "skipped")


@dataclass
class Case:
    name: str
    topic: str
    calls: set[KernelCall] = field(default_factory=set)
    failure: str | None = None
    skipped: str | None = None
    seconds: float = 0.0

    @property
    def outcome(self) -> str:
        if self.failure is not None:
            return "failed"
        if self.skipped is not None:
            return "skipped"
        return "stand-in" if any(call.stood_in for call in self.calls) else "passed"

    @property
    def own_kernels(self) -> set[str]:
        return {call.kernel for call in self.calls if call.own}


@dataclass
class Cell:
    """One kernel, on one weight format and float type. Each field counts cases.

    Attributes:
        stand_in: The reference did the work of this basic kernel.
        composed: The core built this fused kernel from basic ones.
    """

    passed: int = 0
    failed: int = 0
    stand_in: int = 0
    composed: int = 0

    @property
    def status(self) -> str:
        if self.failed:
            return "fail"
        if self.passed:
            return "partial" if self.stand_in else "pass"
        return "stand-in" if self.stand_in else "composed" if self.composed else "untested"


@dataclass
class Results:
    """`backend` is None if it could not be loaded. `errors` are faults of the run as a whole."""

    settings: Settings
    backend: Backend | None
    cases: list[Case] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.objections()

    @property
    def failures(self) -> list[Case]:
        return [case for case in self.cases if case.outcome == "failed"]

    def counts(self) -> dict[str, int]:
        counts = Counter(case.outcome for case in self.cases)
        return {outcome: counts[outcome] for outcome in OUTCOMES}

    def objections(self) -> list[str]:
        """Every reason why the run is not a pass."""
        if self.errors or self.backend is None:
            return self.errors
        ran = [case for case in self.cases if case.outcome != "skipped"]
        if not ran:
            return ["no case ran; check -k and --size"]
        found = [f"{len(self.failures)} of {len(ran)} cases failed"] if self.failures else []
        if not any(case.own_kernels for case in ran):
            found.append("no case ran a kernel of the backend's own")
        if self.settings.complete:
            if missing := sorted({call.row for case in ran for call in case.calls if call.stood_in}):
                found.append(f"the reference stood in for {', '.join(missing)}")
            if unserved := [dtype_name(dtype) for dtype in FLOAT_DTYPES if dtype not in self.backend.kernels.dtypes]:
                found.append(f"the backend does not serve {', '.join(unserved)}")
        return found

    def table(self) -> dict[str, dict[str, Cell]]:
        """The cells that some case reached, by kernel and format and then by type, in the contract's order."""
        cells: dict[str, dict[str, Cell]] = defaultdict(lambda: defaultdict(Cell))
        failed_alone = {kernel for case in self.failures if len(case.own_kernels) == 1 for kernel in case.own_kernels}
        for case in self.cases:
            # When a case of several kernels fails, one that also fails by itself explains it.
            blamed = case.own_kernels & failed_alone or case.own_kernels
            for call in sorted(case.calls) if case.outcome != "skipped" else []:
                cell = cells[call.row][call.dtype]
                cell.passed += call.own and case.failure is None
                cell.failed += call.own and case.failure is not None and call.kernel in blamed
                cell.stand_in += call.stood_in
                cell.composed += not call.own and not call.stood_in
        rows = [KernelCall(kernel, format).row for kernel in BASIC_KERNELS + FUSED_KERNELS for format in FORMATS]
        return {row: dict(cells[row]) for row in rows if row in cells}
