"""What a gate's store keeps when it runs out of room."""

import numpy as np

from checks.kernels.store import Store

KIB, MIB = 2**10, 2**20


def kept_of_200(store, size):
    before = store.size
    for number in range(200):
        store.get((size, number), lambda: np.zeros(size, "uint8"))
    return (store.size - before) // size


def test_larger_things_leave_room_for_smaller_ones():
    store = Store(64 * MIB)
    assert 10 < kept_of_200(store, 4 * MIB) < 16
    assert 0 < kept_of_200(store, 256 * KIB) < 200
    assert kept_of_200(store, 16 * KIB) == 200
    assert store.size < store.limit
