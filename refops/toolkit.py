"""All that `checks` takes from this package besides its public names. It is no part of the public interface."""

from refops._exact import EXACT
from refops._inputs import Arg
from refops._jaxprs import Equation, FlatJaxpr, JaxprWalker, Retracer, TracedWalker, expanded, form_of, is_key
from refops._numerics import IN_FLOAT32, SATURATING, TEXTBOOK, standard_promotion
from refops._op import Declaration, declaration_of
from refops._oracle import in_float64, is_array, to_numpy, warn_of_no_estimate, widen
from refops._outputs import Outputs
from refops._shards import axis_names, manual_axes
from refops._widening import Trace, bind_wide, depends_on_dtype, is_in_a_library, run_wide, stays_narrow
from refops._x64 import enable_x64
from refops.scaled import block_size

__all__ = [
    "EXACT",
    "IN_FLOAT32",
    "SATURATING",
    "TEXTBOOK",
    "Arg",
    "Declaration",
    "Equation",
    "JaxprWalker",
    "Outputs",
    "FlatJaxpr",
    "Retracer",
    "Trace",
    "TracedWalker",
    "axis_names",
    "bind_wide",
    "block_size",
    "declaration_of",
    "depends_on_dtype",
    "enable_x64",
    "expanded",
    "form_of",
    "in_float64",
    "is_array",
    "is_in_a_library",
    "is_key",
    "manual_axes",
    "run_wide",
    "standard_promotion",
    "stays_narrow",
    "to_numpy",
    "warn_of_no_estimate",
    "widen",
]
