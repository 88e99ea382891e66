"""Where things that are slow to make are kept for the next kernel."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Self, TypeVar

Thing = TypeVar("Thing")


class Shelf:
    """A place for things under labels. This one keeps nothing; a gate's `Store` does."""

    def get(self, label: Hashable, make: Callable[[], Thing]) -> Thing:
        """What is kept under this label, or else what `make` gives."""
        return make()

    def part(self, *label: Hashable) -> "Shelf":
        """A shelf whose labels are apart from this one's."""
        return self

    def has_room(self, size: float) -> bool:
        """Whether so many more bytes would be kept."""
        return False


NOWHERE = Shelf()


@dataclasses.dataclass(frozen=True, eq=False)
class Shelved:
    """A thing with a shelf for what is made from it. `dataclasses.replace` gives another thing, which has none."""

    shelf: Shelf = dataclasses.field(default=NOWHERE, init=False, repr=False, compare=False)

    def on(self, shelf: Shelf) -> Self:
        other = dataclasses.replace(self)
        object.__setattr__(other, "shelf", shelf)
        return other
