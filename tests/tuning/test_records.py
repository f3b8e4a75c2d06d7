import subprocess
import sys
from dataclasses import replace

import pytest

from stridec import Error
from stridec.tuning.records.store import Record, RecordKey, RecordStore

KEY = RecordKey("00112233aabbccdd", "x86-avx2", 1)
RECORD = Record(KEY, "8x8 from 8x8, 8x8", "won", 12.5, 1.25, {"algorithm": "direct", "rows": 6}, "0a0b0c0d")

# Files that users have committed hold such lines. This one must stay readable in every release.
FORMAT_1 = (
    '{"stridec_tuning": 1, "workload": "00112233aabbccdd", "target": "x86-avx2", "threads": 1, '
    '"layer": "8x8 from 8x8, 8x8", "outcome": "won", "microseconds": 12.5, "speedup": 1.25, '
    '"choice": {"algorithm": "direct", "rows": 6}, "baseline": "0a0b0c0d"}\n'
)


def make_records(count):
    return [replace(RECORD, microseconds=float(index)) for index in range(count)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


def test_the_first_format_is_written_and_read(path):
    RecordStore(path, writable=True).add([RECORD])
    assert path.read_text() == FORMAT_1
    assert RecordStore(path)[KEY] == [RECORD]
    assert RecordStore(path)[replace(KEY, threads=2)] == []


def test_adding_a_record_again_changes_nothing(path):
    assert [RecordStore(path, writable=True).add([RECORD]) for _ in range(2)] == [1, 0]
    assert path.read_text() == FORMAT_1


def test_a_merge_keeps_both_sides_even_with_its_conflict_markers_and_crlf(path):
    ours, theirs, common = (record.to_json_line().decode() for record in make_records(3))
    text = f"{common}<<<<<<< HEAD\n{ours}{common}=======\n{theirs}\n>>>>>>> topic\n"
    path.write_text(text, newline="\r\n")
    assert RecordStore(path)[KEY] == make_records(3)


def test_a_write_truncated_at_any_byte_corrupts_no_other_line(path):
    first, truncated, last = make_records(3)
    for length in range(len(truncated.to_json_line()) - 1):
        path.write_bytes(first.to_json_line() + truncated.to_json_line()[:length] + b"\0" * (length % 2))
        RecordStore(path, writable=True).add([last])
        assert RecordStore(path)[KEY] == [first, last]


def test_lines_of_a_later_format_are_kept_and_counted(path):
    later = '{"stridec_tuning": 2, "anything": []}\n'
    path.write_text(later)
    records = RecordStore(path, writable=True)
    records.add([RECORD])
    records.refresh()
    assert records.newer_format_count == 1 and path.read_text() == later + FORMAT_1


@pytest.mark.parametrize(
    "content",
    [b"\x08\x08\x12\xff\xfe a model", b"notes\n", b"[1]", b'{"a": 1}', b"{\n}", b"[" * 100_000]
    + [FORMAT_1.replace(*change).encode() for change in [("1.25", '"x"'), ("1.25", "NaN"), ("choice", "c")]],
    ids=range(9),
)
def test_a_file_of_another_format_is_rejected_and_unmodified(path, content):
    path.write_bytes(content)
    with pytest.raises(Error, match=r"line \d of .*records.jsonl is not a tuning record"):
        RecordStore(path, writable=True)
    assert path.read_bytes() == content


def test_a_missing_file_is_created_only_if_writable(path):
    with pytest.raises(Error, match="No such file"):
        RecordStore(path)
    with pytest.raises(Error, match="No such file"):
        RecordStore(path / "inside", writable=True).refresh()
    RecordStore(path, writable=True).refresh()
    assert RecordStore(path)[KEY] == []


def start_writer(path, code):
    prelude = "from dataclasses import replace; from stridec.tuning.records.store import *; import sys\n"
    script = f"{prelude}record, records = {RECORD!r}, RecordStore(sys.argv[1], writable=True)\n{code}"
    return subprocess.Popen([sys.executable, "-c", script, path], stderr=subprocess.PIPE, text=True)


def test_a_full_disk_leaves_the_file_intact_and_reports_the_unwritten_records(path):
    path.write_text(FORMAT_1)
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({len(FORMAT_1) + 50},) * 2)\n"
    stderr = start_writer(path, limit + "records.add([replace(record, microseconds=0.0)])").communicate()[1]
    assert path.read_text() == FORMAT_1
    assert "cannot add to" in stderr and make_records(1)[0].to_json_line().decode() in stderr


def test_concurrent_writers_lose_no_records(path):
    code = "for i in range({}, 120, 3): records.add([replace(record, microseconds=float(i))])"
    for process in [start_writer(path, code.format(start)) for start in range(3)]:
        assert process.communicate()[1] == ""
    assert sorted(path.read_bytes().splitlines(True)) == sorted(record.to_json_line() for record in make_records(120))
