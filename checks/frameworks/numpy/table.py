"""Stock NumPy."""

import numpy as np

from checks.frameworks.tables import NOT_IN_ARRAY_LIBRARIES, array_api

TABLE = {
    **NOT_IN_ARRAY_LIBRARIES,
    **array_api(np),
    "logcumsumexp": np.logaddexp.accumulate,
}
