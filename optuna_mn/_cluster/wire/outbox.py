"""A supervisor's messages to the driver. It needs only the standard library.

If they filled the buffers of a driver that is suspended, TCP would stall, and the kernel could not
tell that from a lost host. So only a few are on their way at a time, and the rest wait here.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

from optuna_mn._cluster.wire import messages, tcp

WINDOW = 1 << 14
"""The bytes that are sent before the driver has to confirm that it has read them."""
# The kernel's buffers hold each packet with this much beside it.
_OVERHEAD = 512
_REPORTS_IN_A_MESSAGE = 500


class Outbox:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._held: collections.deque[object] = collections.deque()
        self._unconfirmed = 0

    def put(self, message: object) -> None:
        if isinstance(message, messages.Reports):
            self._add_reports(message.reports)
        elif self._held and type(message) is type(self._held[-1]) is messages.Latest:
            self._held[-1] = message
        # The messages that wait are signs of life already.
        elif not (self._held and isinstance(message, messages.Printed)):
            self._held.append(message)
        self._flush()

    def on_receipt(self) -> None:
        self._unconfirmed = 0
        self._flush()

    def _add_reports(self, reports: list[tuple[int, float, float]]) -> None:
        if self._held and isinstance(last := self._held[-1], messages.Reports):
            self._held.pop()
            reports = last.reports + reports
        for start in range(0, len(reports), _REPORTS_IN_A_MESSAGE):
            self._held.append(messages.Reports(reports[start : start + _REPORTS_IN_A_MESSAGE]))

    def _flush(self) -> None:
        while self._held and self._unconfirmed < WINDOW:
            data = tcp.encode(self._held.popleft())
            self._unconfirmed += len(data) + _OVERHEAD
            if self._unconfirmed >= WINDOW:
                data += tcp.encode(messages.Receipt())
            self._send(data)
