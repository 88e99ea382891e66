"""The entries that the tables of libraries put together themselves."""

import numpy as np
import pytest

from checks.frameworks.tables import array_api
from tests.helpers import normal


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("ord", [1, 2, np.inf])
@pytest.mark.parametrize(("shape", "axis"), [((3, 4), None), ((3, 4), -1), ((2, 3, 4), (0, 2)), ((0, 3, 4), (1, -1))])
def test_a_library_without_vector_norm_is_not_asked_for_a_matrix_norm(monkeypatch, shape, axis, ord, keepdims):
    x, params = normal(*shape), {"axis": axis, "ord": ord, "keepdims": keepdims}
    due = np.linalg.vector_norm(x, **params)
    monkeypatch.delattr(np.linalg, "vector_norm")  # as in CuPy
    np.testing.assert_allclose(array_api(np)["vector_norm"](x, **params), due, rtol=1e-6, strict=True)
