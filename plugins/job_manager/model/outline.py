"""Jobspecs with bulky attributes that fluxlite itself never reads (invariant I8).

Decoded, 15 MB of JSON can take a second and 400 MB. So the job manager works on an outline, in which each
such attribute is a short stand-in, and puts their text back in what it stores or sends.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import accumulate

import msgspec

from fluxlite.errors import FormatError
from fluxlite.formats import document
from fluxlite.formats.jobspec import SYSTEM_KEYS

LEAST_JOBSPEC_BYTES = 256 << 10  # A smaller one is decoded in a few milliseconds.
LEAST_BULK_BYTES = 1 << 10
MOST_KEYS = 1 << 16  # Beside the user's.
PIECE_BYTES = 32 << 10
PIECE_COST = 3000  # In the units of broker/slices.py.

_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_COMMA = re.compile(b",")
_NESTING = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes.
_NO_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_PUNCTUATION = bytes.maketrans(b"[{]},:", b"      ")


class _Attributes(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    system: msgspec.Raw
    user: msgspec.Raw = msgspec.Raw()  # Empty if there is none.


class _Jobspec(msgspec.Struct, forbid_unknown_fields=True):
    version: msgspec.Raw
    resources: msgspec.Raw
    tasks: msgspec.Raw
    attributes: _Attributes


class Outline:
    def __init__(self, jobspec: bytes, needed: Collection[str] = ()) -> None:
        """`needed` are paths that are to be changed. Whatever is wrong with it is left for its decoder."""
        self.text = self._whole = jobspec
        self._bulk: list[tuple[msgspec.Raw, int]] = []  # Each with its depth.
        self._hidden: list[str] = []  # Their paths.
        self._needed = needed
        if len(jobspec) >= LEAST_JOBSPEC_BYTES:
            with suppress(ValueError, RecursionError):
                self._take_bulk(msgspec.json.decode(jobspec, type=_Jobspec))

    def _take_bulk(self, jobspec: _Jobspec) -> None:
        self._mark = os.urandom(16).hex().encode()  # So that nothing else can be taken for a stand-in.
        attributes = jobspec.attributes
        if bytes(memoryview(attributes.user)[:1]) == b"{":
            attributes.user = self._stand_in("attributes.user", attributes.user, 2)
        if bytes(attributes.system).count(b":") <= MOST_KEYS:
            system = {
                key: value if key in SYSTEM_KEYS else self._stand_in(f"attributes.system.{key}", value, 3)
                for key, value in _members(attributes.system).items()
            }
            attributes.system = msgspec.Raw(msgspec.json.encode(system))
        self.text = msgspec.json.encode(jobspec)

    def _stand_in(self, path: str, value: msgspec.Raw, depth: int) -> msgspec.Raw:
        if len(value) < LEAST_BULK_BYTES or any(_overlap(path, each) for each in self._needed):
            return value
        self._bulk.append((value, depth))
        self._hidden.append(path)
        return msgspec.Raw(b'{"%b":%d}' % (self._mark, len(self._bulk) - 1))

    def hides(self, paths: Collection[str]) -> bool:
        """Whether it lacks something that a change to these paths needs."""
        return any(_overlap(hidden, path) for hidden in self._hidden for path in paths)

    def filled(self, text: bytes) -> bytes:
        """`text` is the outline's, or what `document.dump` makes of a changed copy."""
        if text is self.text:
            return self._whole  # No copy, since fresh memory is most of the cost.
        if not self._bulk:
            return text
        parts = re.split(rb'\{"%b":(\d+)\}' % self._mark, text)
        parts[1::2] = [self._bulk[int(number)][0] for number in parts[1::2]]
        return b"".join(parts)

    def check_bulk(self, max_depth: int) -> Iterator[int]:
        """In slices, raise what `document.parse_json` would. Its grammar has been checked already."""
        for value, depth in self._bulk:
            for piece in _without_strings(memoryview(value)):
                steps = memoryview(piece.translate(_NESTING, _NO_BRACKETS)).cast("b")
                depths = list(accumulate(steps, initial=depth))
                if max(depths) > max_depth:
                    raise document.too_deep(max_depth)
                depth = depths[-1]
                numbers = b"[%b]" % b",".join(dict.fromkeys(piece.translate(_PUNCTUATION).split()))
                document.parse_json(numbers, max_bytes=len(numbers))
                yield PIECE_COST


def _overlap(path: str, other: str) -> bool:
    return f"{path}.".startswith(f"{other}.") or other.startswith(f"{path}.")


def _without_strings(text: memoryview) -> Iterator[bytes]:
    """In pieces that end at a comma, so that no number, character or escape is cut."""
    at, is_in_string = 0, False
    while at < len(text):
        end = comma.end() if (comma := _COMMA.search(text, at + PIECE_BYTES)) else len(text)
        piece, at = bytes(text[at:end]), end
        try:
            piece.decode()
        except UnicodeDecodeError:  # Its position counts from the start of the piece.
            raise FormatError("the document is not UTF-8") from None
        parts = piece.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[is_in_string::2])
        is_in_string ^= len(parts) % 2 == 0
