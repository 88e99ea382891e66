"""Is this op right, in value and in gradient, on this device?

The names in `__all__` are the public interface; the modules behind them are not.
"""

from checks.api import assert_matches, verify
from checks.closeness import assert_close
from checks.report import Report
from checks.result import Result
from checks.sweeps.driver import sweep
from checks.sweeps.outcome import Sweep

__all__ = ["Report", "Result", "Sweep", "assert_close", "assert_matches", "sweep", "verify"]
