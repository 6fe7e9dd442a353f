"""Find cancellation bugs in tests. Nothing here needs pytest."""

from ._stuck import StuckCall, assert_cancels_promptly
from ._sweep._report import CancellationBug, SweepReport
from ._sweep._search import sweep_cancellation
from ._sweep._trial import Trial

__all__ = [
    "CancellationBug",
    "StuckCall",
    "SweepReport",
    "Trial",
    "assert_cancels_promptly",
    "sweep_cancellation",
]
