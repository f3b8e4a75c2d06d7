"""Process-wide settings of the Python interpreter that hold while any thread compiles."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# A build thread acquires the GIL about 60 times for each kernel, and by default waits up to 5 ms each time.
_SWITCH_INTERVAL_SECONDS = 0.0005

# IR nodes are numerous, long-lived and seldom in cycles. With the default of 2,000, collection takes 10% of the time.
_GC_THRESHOLD = 1_000_000

_lock, _original_settings, _user_count = threading.Lock(), ExitStack(), 0


@contextmanager
def configure_interpreter() -> Iterator[None]:
    """Collect garbage less often, and switch threads more often. The last exit undoes it."""
    global _user_count
    with _lock:
        if not _user_count:
            _original_settings.callback(sys.setswitchinterval, sys.getswitchinterval())
            _original_settings.callback(gc.set_threshold, *gc.get_threshold())
            sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
            gc.set_threshold(gc.get_threshold()[0] and _GC_THRESHOLD)  # 0 means that collection is disabled
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                _original_settings.close()
