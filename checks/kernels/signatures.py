"""What a kernel's parameters say: how many arrays it takes, and which of them the user means by a name."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from checks.core.call import COTANGENT, positional_parameters
from checks.core.errors import unknown
from checks.frameworks.function import Function
from checks.kernels.binding import names_of

# Optional parameters of a kernel that are None by default, and yet no arrays.
_USUAL_SETTINGS = {"dim", "out", "dtype", "name", "is_causal", "sm_scale", "softmax_scale"}


def arity(
    adapter: type[Function],
    kernel: Callable[..., Any],
    least: int,
    most: int,
    keywords: Collection[str],
    settings: Collection[str],
) -> int:
    """Required positional parameters count, and so do optional ones that look like the op's optional arrays.

    The kernel gets the `keywords` by name. The `settings` are the op's parameters.
    """
    try:
        signature = adapter.signature(kernel)
    except (TypeError, ValueError):  # built-in functions have none
        return least
    positional = [p for p in positional_parameters(signature) if p.name not in keywords]
    count = sum(p.default is p.empty for p in positional)
    for p in positional[count:most]:
        if count >= least and (p.default is not None or p.name in {*settings, *_USUAL_SETTINGS}):
            break
        count += 1
    takes_any_number = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    return max(count, least) if takes_any_number else count


def positions_of(
    writes: Sequence[str | int], names: Sequence[str], tops: Sequence[Any], kernel: Callable[..., Any]
) -> tuple[int, ...]:
    """An argument goes by the reference's name for it, by the kernel's, or by its position.

    For each array, `names` has the reference's name, and `tops` the position or keyword of the argument that holds it.
    """
    own_names = names_of(kernel, 1 + max((top for top in tops if isinstance(top, int)), default=0))
    found = []
    for wanted in (one for one in writes if one != COTANGENT):
        places = [i for i, name in enumerate(names) if re.match(rf"{re.escape(str(wanted))}($|[.\[])", name)]
        top = own_names.index(wanted) if wanted in own_names else wanted
        places = places or [i for i, own in enumerate(tops) if own == top]
        if not places:
            raise unknown("array in `writes`,", wanted, [*names, COTANGENT])
        found += places
    return tuple(dict.fromkeys(found))
