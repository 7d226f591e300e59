"""Finding metrics in a file of TensorBoard's events, with TensorBoard's own reader."""

from __future__ import annotations

import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from optuna_mn._metrics import (
    CHUNK,
    MOST_KEYS,
    Found,
    Notice,
    Reading,
    UnreadableError,
    Watch,
    to_step,
    with_lines,
)

IN_NAME = "tfevents"
_FRAME = 16  # The bytes around each record: its length and two checksums.


def check_events(watch: Watch) -> None:
    if not importlib.util.find_spec("tensorboard"):
        raise UnreadableError("its events need TensorBoard: `pip install tensorboard`.")
    if watch.step or watch.only or not all(isinstance(each, str) for each in watch.metrics):
        raise UnreadableError(
            "TensorBoard's events have their own steps, and no lines. Name the metric by its tag, "
            "and leave out --step, --only and --pattern."
        )


class EventFile:
    """Such a file only ever grows. Its first `old_size` bytes are from before the trial."""

    def __init__(self, path: str, watch: Watch, old_size: int) -> None:
        self._path = path
        self._watch = watch
        self._old_size = old_size
        self._loader: Any = None
        self._offset = 0
        self._names: dict[str, None] = {}

    def read(self, status: os.stat_result, *, is_last: bool) -> Iterator[list[Found]]:
        if status.st_size <= max(self._offset, self._old_size):
            return
        found: list[Found] = []
        pause_at = self._offset + CHUNK
        for record in self._records():
            self._offset += len(record) + _FRAME
            if self._offset > self._old_size:
                found += self._scalars(record)
            if self._offset >= status.st_size:
                break
            if self._offset > pause_at:
                yield found
                found, pause_at = [], self._offset + CHUNK
        if is_last and self._offset < status.st_size:
            what = f"a file of events is cut short or damaged at byte {self._offset}"
            text = with_lines(what, [self._path], "The rest of it is not read.")
            found.append(Notice("events", text))
        yield found

    def rest(self) -> list[Found]:
        return []

    def names(self) -> list[str]:
        return list(self._names)

    def _records(self) -> Iterator[bytes]:
        check_events(self._watch)
        # This module's presence keeps TensorBoard from importing TensorFlow, which takes seconds.
        sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("notf"))
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat import tf

        try:
            self._loader = self._loader or RawEventFileLoader(self._path)
            yield from self._loader.Load()
        except tf.errors.OpError as error:
            raise OSError(str(error)) from None

    def _scalars(self, record: bytes) -> Iterator[Reading]:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray

        event = Event.FromString(record)
        for each in event.summary.value:
            if each.tag in self._names and each.tag not in self._watch.wanted:
                continue
            if each.HasField("simple_value"):
                value = each.simple_value
            elif each.HasField("tensor") and not each.tensor.tensor_shape.dim:
                if (array := make_ndarray(each.tensor)).dtype.kind not in "fiu":
                    continue
                value = float(array)
            else:
                continue
            if len(self._names) < MOST_KEYS:
                self._names[each.tag] = None
            for index, metric in enumerate(self._watch.wanted):
                if metric == each.tag:
                    line = f"{each.tag} at step {event.step} of {self._path}"
                    yield Reading(index, value, to_step(event.step), line)
