"""Pairs the parameters and buffers of two modules."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.frameworks.bound import Stored

_MOST_LISTED = 4  # parameters in a message
Rule = Callable[[Stored, Iterable[Stored]], Iterator[Stored]]  # those of the free ones that could be its partner


class ParametersDiffer(UsageError):
    """Two modules' parameters cannot be matched."""


def paired(ours: Iterable[Stored], theirs: Iterable[Stored], rules: Sequence[Rule]) -> dict[Stored, Stored]:
    """Each rule in turn finds partners for those of `ours` that have none yet, among the others that are still free."""
    ours, free, partners = list(ours), list(theirs), dict[Stored, Stored]()
    for rule in rules:
        for own in ours:
            if own not in partners and (partner := next(rule(own, free), None)):
                partners[own] = partner
                free.remove(partner)
    return {own: partners[own] for own in ours if own in partners}


def _alike(own: Stored, free: Iterable[Stored]) -> Iterator[Stored]:
    return (one for one in free if (one.usual_shape, one.is_parameter) == (own.usual_shape, own.is_parameter))


def _by_name(own: Stored, free: Iterable[Stored]) -> Iterator[Stored]:
    return _alike(own, (one for one in free if one.name == own.name))


def _by_usual_name(own: Stored, free: Iterable[Stored]) -> Iterator[Stored]:
    return _alike(own, (one for one in free if one.usual_name == own.usual_name))


def _by_order(own: Stored, free: Iterable[Stored]) -> Iterator[Stored]:
    """Buffers of one shape may mean different things, such as a mask and its opposite. So they need a name."""
    return _alike(own, (one for one in free if own.is_parameter or one.last_name == own.last_name))


def matched(references: Sequence[Stored], kernels: Sequence[Stored]) -> list[tuple[Stored, Stored]]:
    """For modules that are to share their arrays. Every parameter must have a partner; a buffer may lack one."""
    partners = paired(references, kernels, [_by_name, _by_usual_name, _by_order])
    alone = [one for one in references if one not in partners]
    free = [one for one in kernels if one not in partners.values()]
    if any(stored.is_parameter for stored in (*alone, *free)):
        raise ParametersDiffer(
            f"The modules' parameters cannot be matched by name, or by order and shape. Left over are {_listed(alone)} "
            f"in the reference, and {_listed(free)} in the kernel. Give both the same parameters. Or, to keep each "
            "module's own and check no gradient of them, pass `lambda *args: module(*args)`."
        )
    return list(partners.items())


def without_a_partner(
    references: Sequence[Stored], kernels: Sequence[Stored], pairs: Sequence[tuple[Stored, Stored]]
) -> list[Stored]:
    """The reference's floating buffers for which the kernel has none, not even under another name."""
    taken = {one for pair in pairs for one in pair}
    free = [one for one in kernels if one not in taken]
    return [one for one in references if one not in taken and is_floating(one.value) and not any(_alike(one, free))]


def _listed(found: Sequence[Stored]) -> str:
    names = [f"{stored.name} {list(stored.value.shape)}" for stored in found if stored.is_parameter]
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more if names else "none"
