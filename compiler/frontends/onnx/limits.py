"""Limits on the size of a model. `ops.stages` has the limit on the elements of one tensor."""

MAX_NODES = 50_000  # with functions inlined and recurrent layers unrolled
MAX_FOLDED_BYTES = 2**30  # total of folded constants, excluding the file's initializers
MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit; external data does not count
