"""The tuning record file: append-only, with one measurement per line.

Each line is self-contained and has a format version, and order is irrelevant, so files merge by concatenation.
"""

import fcntl
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from io import FileIO
from pathlib import Path
from typing import Any, get_origin

from stridec.targets.errors import Error, convert_os_errors

FORMAT = 1
_LINE_PREFIX = b'{"stridec_tuning"'
_CONFLICT_MARKERS = (b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")
_RENAMED_TO_FUSED = ("ring", "rowwise", "weave")  # as stridec 0.1.0 recorded them; their fields are unchanged

SELECTABLE_OUTCOMES = ("untuned", "won")  # the outcomes that may be compiled
FAULT_OUTCOMES = ("wrong", "crashed")  # the outcomes that exclude a choice, regardless of other records


@dataclass(frozen=True)
class RecordKey:
    workload: str  # a digest of the layer's formula
    target: str
    threads: int


@dataclass(frozen=True)
class Record:
    key: RecordKey
    layer: str  # a human-readable description, not used for lookup
    outcome: str  # one of SELECTABLE_OUTCOMES or FAULT_OUTCOMES, "lost", or "timed out"
    microseconds: float  # 0 if it was not timed, as is `speedup`
    speedup: float  # over the baseline
    choice: dict[str, Any]
    baseline: str  # a digest of the cost model's choice at the time

    def to_json_line(self) -> bytes:
        stored = asdict(self)
        return json.dumps({"stridec_tuning": FORMAT, **stored.pop("key"), **stored}).encode() + b"\n"

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Record:
        record = _parse_dataclass(cls, stored | {"key": _parse_dataclass(RecordKey, stored)})
        if record.choice.get("algorithm") in _RENAMED_TO_FUSED:
            return replace(record, choice=record.choice | {"algorithm": "fused"})
        return record


def _parse_dataclass(record_type: type, stored: dict[str, Any]) -> Any:
    for field in fields(record_type):
        expected: Any = int | float if field.type is float else get_origin(field.type) or field.type
        if not isinstance(stored.get(field.name), expected):
            raise ValueError(f"field {field.name!r} is missing or has the wrong type")
        if field.type is float and not 0 <= stored[field.name] < 1e100:
            raise ValueError(f"field {field.name!r} is out of range: {stored[field.name]}")
    return record_type(**{field.name: stored[field.name] for field in fields(record_type)})


class RecordStore:
    """The records in the file `path`, or an in-memory store if `path` is None."""

    def __init__(self, path: str | os.PathLike[str] | None = None, *, writable: bool = False) -> None:
        self.path = None if path is None else Path(path)
        self.newer_format_count = 0  # lines with a format version above FORMAT
        self._records: dict[RecordKey, dict[bytes, Record]] = defaultdict(dict)
        self._seen_lines: set[bytes] = set()
        self._mode = "a+b" if writable else "rb"  # a read-only file then fails before any measurement
        if not writable or os.path.lexists(path or ""):
            self.refresh()

    def __getitem__(self, key: RecordKey) -> list[Record]:
        """Return the records for `key`, in an order that is independent of the file's."""
        return [record for _, record in sorted(self._records[key].items())]

    def refresh(self) -> None:
        """Load the records that other processes have appended. Creates the file if the store is writable."""
        if self.path is None:
            return
        with convert_os_errors(f"cannot open the tuning records {self.path}"), self._open_locked(fcntl.LOCK_SH) as file:
            file.seek(0)
            for line_number, line in enumerate(file.readall().splitlines(), 1):
                if line not in self._seen_lines:
                    self._parse_line(line.strip(b" \t\0"), line_number)  # a power failure can leave NUL bytes
                    self._seen_lines.add(line)

    def _parse_line(self, line: bytes, line_number: int) -> None:
        if line.startswith(_CONFLICT_MARKERS):
            return
        try:
            stored = json.loads(line)
            if stored["stridec_tuning"] > FORMAT:
                self.newer_format_count += 1
            else:
                self._index_record(Record.from_dict(stored))
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            has_prefix = _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)])
            if not (has_prefix and isinstance(error, json.JSONDecodeError)):  # a truncated record is skipped
                raise Error(f"line {line_number} of {self.path} is not a tuning record: {error}") from None

    def _index_record(self, record: Record) -> None:
        self._records[record.key][record.to_json_line()] = record

    def add(self, records: Sequence[Record]) -> int:
        """Append the new ones among `records` and sync the file. Returns their count."""
        new = [record for record in records if record.to_json_line() not in self._records[record.key]]
        lines = b"".join(record.to_json_line() for record in new)
        if self.path and new:
            try:
                with self._open_locked(fcntl.LOCK_EX) as file:
                    _append_lines(file, lines)
            except OSError as error:
                raise Error(
                    f"cannot add to {self.path}: {error.strerror}. Its earlier lines are intact. "
                    f"To keep the last measurements, append these:\n{lines.decode()}"
                ) from error
        for record in new:
            self._index_record(record)
        return len(new)

    @contextmanager
    def _open_locked(self, lock_type: int) -> Iterator[FileIO]:
        """Open and lock the file. It is reopened each time, because an editor or git may have replaced it."""
        assert self.path
        with FileIO(self.path, self._mode) as file:
            fcntl.flock(file, lock_type)
            yield file


def _append_lines(file: FileIO, lines: bytes) -> None:
    size = file.seek(0, os.SEEK_END)
    if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # a writer was killed in mid-line
        lines = b"\n" + lines
    try:
        while lines:
            lines = lines[file.write(lines) :]
        os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            file.truncate(size)
        raise
