"""The format of a training step's state, which is also its checkpoint.

The tensors come first. Then a descriptor: a JSON list of `[key, dtype, shape, offset]`, padded with spaces, and a
footer of four little-endian 32-bit words: the list's CRC-32, its padded length, the version, and MAGIC.
"""

import json
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from stridec.targets.artifact.program import Program, State, StateTensor, TensorSpec, align_size
from stridec.targets.errors import Error

VERSION = 1
MAGIC = int.from_bytes(b"STRC", "little")
FOOTER = struct.Struct("<4I")

_MISMATCH = "it is of another model, trainable set or optimizer"


def encode_descriptor(tensors: Sequence[StateTensor]) -> bytes:
    rows = [[tensor.key, tensor.spec.dtype, tensor.spec.shape, tensor.offset] for tensor in tensors]
    text = json.dumps(rows).encode()
    text = text.ljust(align_size(len(text) + FOOTER.size) - FOOTER.size)
    return text + FOOTER.pack(zlib.crc32(text), len(text), VERSION, MAGIC)


def restore_checkpoint(
    block: np.ndarray, state: State, checkpoint: np.ndarray, get_initial: Callable[[], np.ndarray]
) -> None:
    """Copy `checkpoint` into `block`, tensor by tensor. Tensors that 0.1.0 did not store get their initial values."""
    if (stored := _decode_descriptor(checkpoint)) is None:
        if len(checkpoint) != state.unversioned_bytes:
            raise Error(
                f"the checkpoint has {len(checkpoint):,} bytes and no descriptor, so it is truncated or is not this "
                f"step's: its state has {state.bytes:,} bytes, or {state.unversioned_bytes:,} if stridec 0.1.0 saved "
                "it. That version also trained buffers and frozen parameters: to resume such a run, list them in "
                "trainable= too"
            )
        block[:] = np.concatenate([checkpoint, get_initial()[len(checkpoint) :]])
        return
    expected = {tensor.key: tensor for tensor in state.entries}
    if missing := [key for key in expected if key not in stored]:
        raise Error(f"the checkpoint has no tensor {missing[0]!r}: {_MISMATCH}")
    for key, stored_tensor in stored.items():
        if key not in expected:
            raise Error(f"the checkpoint has a tensor {key!r} that this step lacks: {_MISMATCH}")
        if (spec := replace(expected[key].spec, name=key)) != stored_tensor.spec:
            raise Error(f"the checkpoint has {stored_tensor.spec}, and this step has {spec}")
    for key, stored_tensor in stored.items():
        block[expected[key].byte_range] = checkpoint[stored_tensor.byte_range]


def _decode_descriptor(checkpoint: np.ndarray) -> dict[str, StateTensor] | None:
    crc, length, version, magic = FOOTER.unpack(checkpoint[-FOOTER.size :].tobytes().rjust(FOOTER.size))
    if magic != MAGIC:
        return None
    if version > VERSION:
        raise Error(f"the checkpoint has format {version}, and this stridec reads up to {VERSION}")
    text = checkpoint[-FOOTER.size - length : -FOOTER.size].tobytes()
    if zlib.crc32(text) != crc:
        raise Error("the checkpoint's descriptor is damaged")
    tensors = {
        key: StateTensor(TensorSpec(key, tuple(shape), dtype), offset, key, is_parameter=False)
        for key, dtype, shape, offset in json.loads(text)
    }
    expected_size = max(align_size(tensor.byte_range.stop) for tensor in tensors.values()) + length + FOOTER.size
    if len(checkpoint) != expected_size:
        raise Error(f"the checkpoint has {len(checkpoint):,} bytes, and its descriptor says {expected_size:,}")
    return tensors


def set_initial_state(program: Program, block: np.ndarray) -> Program:
    """Return `program` with `block` as its initial state. All-zero tensors are omitted from the weights."""
    state = program.state
    assert state
    starts = sorted({0, *(tensor.offset for tensor in state.entries), align_size(state.entries[-1].byte_range.stop)})
    ranges: list[tuple[int, int]] = []
    for start, stop in zip(starts, [*starts[1:], state.bytes], strict=True):
        if block[start:stop].any():
            start = ranges.pop()[0] if ranges and sum(ranges[-1]) == start else start
            ranges.append((start, stop - start))
    constants = np.frombuffer(program.weights, "uint8")[: state.initial_offset]
    weights = np.concatenate([constants, *(block[start : start + size] for start, size in ranges)])
    return replace(program, weights=weights.data.toreadonly(), state=replace(state, initial_ranges=tuple(ranges)))


def get_initial_state(state: State, weights: np.ndarray) -> np.ndarray:
    block = np.zeros(state.bytes, "uint8")
    for source, target, size in state.get_initial_copies():
        block[target : target + size] = weights[source : source + size]
    return block
