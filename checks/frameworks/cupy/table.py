"""Stock CuPy."""

import cupy
from cupyx.scipy import special

from checks.frameworks.tables import NOT_IN_ARRAY_LIBRARIES, array_api, named

TABLE = {
    **NOT_IN_ARRAY_LIBRARIES,
    **array_api(cupy),
    **named(special, "erf erfc erfinv ndtr log_ndtr digamma entr xlogy xlog1py softmax log_softmax logsumexp"),
    "lgamma": special.gammaln,
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
}
