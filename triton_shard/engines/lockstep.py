"""Carries rank 0's orders to the other ranks over MPI, so that all of them run the same batches."""

import time
from collections.abc import Iterator
from typing import Any

from mpi4py import MPI

_FIRST_NAP_SECONDS = 0.0001
_LONGEST_NAP_SECONDS = 0.02
_NAP_GROWTH = 1.3


class Ranks:
    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD
        self.rank: int = self._world.Get_rank()
        self.size: int = self._world.Get_size()

    def order(self, orders: object) -> None:
        for rank in range(1, self.size):
            self._world.send(orders, dest=rank)

    def orders(self) -> Iterator[Any]:
        """MPI's own receive would spin on a core for as long as the server is idle."""
        while True:
            nap = _FIRST_NAP_SECONDS
            while not self._world.iprobe(source=0):
                time.sleep(nap)
                nap = min(nap * _NAP_GROWTH, _LONGEST_NAP_SECONDS)
            yield self._world.recv(source=0)
