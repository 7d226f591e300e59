"""The transport of a process that is no rank of any job, such as a cluster's driver."""

from __future__ import annotations

from collections.abc import Sequence

from optuna_mn._comm.transport import Bytes, Transport


class Alone(Transport):
    def __init__(self) -> None:
        super().__init__(0, 1, 0)

    def reduce_max(self, numbers: Sequence[int]) -> Sequence[int]:
        return numbers

    def allgather_into(self, part: Bytes, whole: Bytes, sizes: Sequence[int]) -> None:
        whole[:] = part

    def abort(self, exit_code: int) -> None:
        """There is no other rank to end."""

    def _broadcast_into(self, buffer: memoryview) -> None:
        """This rank has the data already."""

    def _split(self, size: int) -> Transport:
        return self
