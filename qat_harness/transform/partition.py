"""Sets that grow by being joined: a union-find."""

from collections.abc import Hashable


class Partition:
    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def leader(self, item: Hashable) -> Hashable:
        """The same for all the items of one set."""
        parents = self._parents
        while (parent := parents.get(item, item)) != item:
            parents[item] = parents.get(parent, parent)
            item = parent
        return item

    def join(self, one: Hashable, other: Hashable) -> None:
        self._parents[self.leader(one)] = self.leader(other)
