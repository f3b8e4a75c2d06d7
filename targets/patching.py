"""Edits the text that TVM generates, and fails if a new TVM has made an edit obsolete."""

import re
from collections.abc import Callable, Iterable

# (pattern, replacement, trigger): `pattern` must match if `trigger` does. An empty trigger matches any text.
type Patch = tuple[str, str | Callable[[re.Match[str]], str], str]


def apply_patches(text: str, patches: Iterable[Patch]) -> str:
    for pattern, replacement, trigger in patches:
        text, match_count = re.subn(pattern, replacement, text)
        assert match_count or not re.search(trigger, text), f"TVM's output has changed: {pattern!r} does not match"
    return text
