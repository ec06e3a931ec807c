"""Tokens and state as bytes, without pickle. docs/formats.md gives the layout.

A value is a scalar, an array, a list, or something that a `Form` takes apart into further values.
Writing, reading, digests, comparison and redaction are each one walk over those four cases.

Reading runs no code that the data names. It imports nothing, and it fills in an instance of a class
that is already defined without calling its `__init__`.
"""

from dataflow.streams.codec.classes import Classes, classes_named
from dataflow.streams.codec.comparing import NO_DIGEST, Difference, differences, digest
from dataflow.streams.codec.form import Opaque, Unstorable
from dataflow.streams.codec.reading import decode
from dataflow.streams.codec.registry import CODECS, register_codec
from dataflow.streams.codec.version1 import digest_v1
from dataflow.streams.codec.walking import brief, count_parts, find_opaque, transform
from dataflow.streams.codec.writing import Packed, Plain, PlainTree, encode, pack_tree

__all__ = [
    "CODECS",
    "NO_DIGEST",
    "Classes",
    "Difference",
    "Opaque",
    "Packed",
    "Plain",
    "PlainTree",
    "Unstorable",
    "brief",
    "classes_named",
    "count_parts",
    "decode",
    "differences",
    "digest",
    "digest_v1",
    "encode",
    "find_opaque",
    "pack_tree",
    "register_codec",
    "transform",
]
