import pytest

import checks


def fault(function, *args, **options):
    """The text with which `assert_gradients` fails."""
    with pytest.raises(AssertionError) as raised:
        checks.assert_gradients(function, *args, **options)
    return str(raised.value)


def line_of(function):
    """Where a finding says that it is written."""
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
