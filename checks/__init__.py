"""Is this op right, in value and in gradient, on this device?

The names in `__all__` are the public interface; the modules behind them are not.
"""

from checks.api import assert_matches, verify
from checks.report import Report
from checks.result import Result

__all__ = ["Report", "Result", "assert_matches", "verify"]
