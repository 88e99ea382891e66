"""Is this op right, in value and in gradient, on this device?

The names in `__all__` are the public interface; the modules behind them are not.
"""

from checks.audits.api import audit
from checks.core.markers import arg, one_of
from checks.core.result import Result
from checks.gradients.api import assert_gradients
from checks.kernels.closeness import assert_close
from checks.kernels.gate import Gate, prepare
from checks.kernels.verify import assert_matches, verify
from checks.models.compare import compare
from checks.models.comparison import Comparison
from checks.models.devices import assert_devices_agree
from checks.models.locate import locate
from checks.program.origin import Origin
from checks.report.report import Report
from checks.searches.api import digits
from checks.searches.outcome import Digits
from checks.sweeps.driver import sweep
from checks.sweeps.outcome import Sweep

__all__ = [
    "Comparison",
    "Digits",
    "Gate",
    "Origin",
    "Report",
    "Result",
    "Sweep",
    "arg",
    "assert_close",
    "assert_devices_agree",
    "assert_gradients",
    "assert_matches",
    "audit",
    "compare",
    "digits",
    "locate",
    "one_of",
    "prepare",
    "sweep",
    "verify",
]
