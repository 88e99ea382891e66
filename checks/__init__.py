"""Is this op right, in value and in gradient, on this device?

The names in `__all__` are the public interface; the modules behind them are not.
"""

from checks.api import assert_matches, verify
from checks.closeness import assert_close
from checks.gradients.api import assert_gradients
from checks.report import Report
from checks.result import Result
from checks.sweeps.driver import sweep
from checks.sweeps.outcome import Sweep
from checks.tracing.api import assert_devices_agree, locate
from checks.tracing.origin import Origin

__all__ = [
    "Origin",
    "Report",
    "Result",
    "Sweep",
    "assert_close",
    "assert_devices_agree",
    "assert_gradients",
    "assert_matches",
    "locate",
    "sweep",
    "verify",
]
