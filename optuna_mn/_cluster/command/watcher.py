"""Reading a command's metrics in a supervisor, so that only numbers cross to the driver."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping

import psutil

from optuna_mn._cluster.command import file_offers
from optuna_mn._cluster.wire import messages
from optuna_mn._metrics import Found, Settled, UnreadableError, Watch, advice
from optuna_mn._metrics.curve import Curve, Value
from optuna_mn._metrics.metric_files import MetricFiles
from optuna_mn._metrics.text_reader import TextReader

_END_OF_LOG = 1 << 18
_PAUSE = 0.2
# On a slow file system the pause grows, so that looking for files takes a small part of the time.
_PAUSE_PER_SECOND = 20
_LONGEST_PAUSE = 5.0
# GlusterFS shows a file's old size for a second after another client has written to it.
_STALE_SECONDS = 1.25
_LOCAL_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")


class Watcher:
    """It reads the rank's output, or else its metric files. Make it before the program starts."""

    def __init__(self, start: messages.StartCommand, send: Callable[[object], None]) -> None:
        self._start = start
        self._watch = watch = start.watch
        self._send = send
        self._began = time.time()
        self._curve = Curve(watch)
        self._printed = TextReader(Watch(()) if watch.file else watch)
        self._files = MetricFiles(watch, skips_old=True) if watch.file else None
        self._topics_sent: set[str] = set()
        self._look_at = 0.0 if watch.file else math.inf
        self._pieces: Iterator[list[Found]] | None = None
        """What is left of the current look at the files."""
        self._is_last_look = self._has_stopped = False
        self._is_reported = True
        """Whether the trial's value so far is its last report."""
        self._latest_sent = self._latest()
        self._send_latest_at = math.inf

    @property
    def look_at(self) -> float:
        """When `look` is next due."""
        return min(self._look_at, self._send_latest_at)

    @property
    def has_a_value(self) -> bool:
        return self._curve.values[0] is not None

    @property
    def pieces_read(self) -> int:
        return self._files.pieces_read if self._files else 0

    def on_output(self, data: bytes) -> None:
        self._pass_on(self._curve.add(self._printed.feed(data)))

    def settle(self, kinds: Mapping[int, Settled]) -> None:
        self._curve.settle(kinds)

    def tail(self) -> str:
        return self._printed.tail()

    def look(self, *, is_last: bool = False) -> bool:
        """Read one piece of the files, and return whether that was all there is for now."""
        began = time.monotonic()
        if began >= self._send_latest_at:
            self._send_latest()
        if not self._files:
            return True
        if self._pieces is None or (is_last and not self._is_last_look):
            self._pieces, self._is_last_look = self._files.read(is_last=is_last), is_last
        try:
            found = next(self._pieces, None)
        except UnreadableError as error:
            self._send(messages.Unreadable(str(error)))
            self._files, self._look_at = None, math.inf
            return True
        if found is not None:
            self._pass_on(self._curve.add(found))
            return False
        now, self._pieces = time.monotonic(), None
        pause = min(max(_PAUSE, _PAUSE_PER_SECOND * (now - began)), _LONGEST_PAUSE)
        self._look_at = math.inf if is_last else now + pause
        return True

    def preview(self) -> None:
        """Tell the driver what the values are, if nothing more is written."""
        if self._files and self._start.has_other_ranks:
            return
        # A process that the rank has left behind may yet finish the last line.
        curve = copy.deepcopy(self._curve)
        curve.add(self._rest())
        curve.finish()
        if not (curve.ambiguity() or curve.only_rounded()):
            self._send(messages.Output(curve.values, []))

    def finish(self) -> None:
        """The program has exited with 0, and no process is left to write."""
        if self._watch.file and self._start.has_other_ranks and not _is_local(self._watch.file):
            time.sleep(_STALE_SECONDS)
        while not self.look(is_last=True):
            pass
        curve = self._curve
        values = curve.add(self._rest()) + curve.finish()
        is_inherited = False
        if not self.has_a_value and (earlier := self._read_earlier_attempts()):
            (curve, values), is_inherited = earlier, True
            self._curve = curve
        names = (self._files or self._printed).names() if curve.lacks_a_name else []
        curve.warn_of_missing(names)
        self._pass_on(values)
        problem = curve.ambiguity()
        if not problem and (rounded := curve.only_rounded()):
            problem = advice.on_rounded(
                self._watch, rounded, file_offers.for_trial(self._start, self._began)
            )
        has_read = bool(self.pieces_read)
        self._send(
            messages.Output(curve.values, names, has_read, curve.kinds, problem, is_inherited)
        )

    def _rest(self) -> list[Found]:
        try:
            return self._files.rest() if self._files else copy.deepcopy(self._printed).finish()
        except UnreadableError as error:
            self._send(messages.Unreadable(str(error)))
            return []

    def _read_earlier_attempts(self) -> tuple[Curve, list[Value]] | None:
        """An attempt may write its last rows, and be ended before they are read."""
        start, file = self._start, self._watch.file
        if not (start.is_retry and file and _is_within(file, start.checkpoint_dir)):
            return None
        watch = dataclasses.replace(self._watch, earlier={}, may_count=True, is_trained=False)
        files, curve = MetricFiles(watch, skips_old=False), Curve(watch)
        with contextlib.suppress(UnreadableError):
            added = itertools.chain.from_iterable(map(curve.add, files.read_all()))
            values = [each for each in added if each.step is not None] + curve.finish()
            return (curve, values) if curve.values[0] and not curve.ambiguity() else None
        return None

    def _pass_on(self, values: list[Value]) -> None:
        if self._has_stopped:
            return
        if problem := self._curve.ambiguity():
            self._has_stopped = True
            return self._send(messages.Ambiguous(problem))
        for topic, text in self._curve.warnings.items():
            if topic not in self._topics_sent:
                self._topics_sent.add(topic)
                self._send(messages.Warn(topic, text))
        if own := [each for each in values if each.reading.metric == 0]:
            self._is_reported = own[-1].step is not None
        reports = [(x.step, x.running, x.reading.value) for x in own if x.step is not None]
        if reports:
            self._send(messages.Reports(reports))
        if values and self._latest() != self._latest_sent:
            self._send_latest_at = min(self._send_latest_at, time.monotonic() + _PAUSE)
            if reports:
                self._send_latest()

    def _latest(self) -> str:
        """What the driver must know, and cannot tell from the reports."""
        first, *others = self._curve.values
        unit = first and (first.unit, first.is_scaled)
        unreported = None if self._is_reported or not first else first.value
        return repr([unit or ("", False), unreported, *(each and each.value for each in others)])

    def _send_latest(self) -> None:
        self._latest_sent, self._send_latest_at = self._latest(), math.inf
        if not self._has_stopped:
            self._send(messages.Latest(list(self._curve.values), self._is_reported))


def _is_within(path: str, folder: str | None) -> bool:
    return folder is not None and (path + os.sep).startswith(folder + os.sep)


def _is_local(path: str) -> bool:
    path = os.path.realpath(path)
    mounts = psutil.disk_partitions(all=True)
    holding = [each for each in mounts if _is_within(path, each.mountpoint.rstrip(os.sep))]
    nearest = max(reversed(holding), key=lambda each: len(each.mountpoint), default=None)
    return nearest is not None and nearest.fstype in _LOCAL_DISKS


def read_end_of_log(reader: TextReader, log: str) -> list[Found]:
    with contextlib.suppress(OSError), open(log, "rb") as file:
        file.seek(max(0, os.path.getsize(log) - _END_OF_LOG))
        return reader.feed(file.read(_END_OF_LOG)) + reader.finish()
    return []


def found_in_log(watch: Watch, log: str) -> messages.Output:
    """What the end of a rank's log would have come to, had that rank been read."""
    reader, curve = TextReader(watch), Curve(watch)
    curve.add(read_end_of_log(reader, log))
    curve.finish()
    return messages.Output(curve.values, reader.names())
