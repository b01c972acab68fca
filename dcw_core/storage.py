"""A schedule as JSON text or as a safetensors file. Both hold one document, with one set of checks.

The format is described in docs/calibration.md. Every later release must open what this one writes.
"""

import dataclasses
import json
import os
import re
import tempfile
import zlib
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from .schedules.default import ClosedLoop
from .schedules.schedule import Schedule
from .schedules.strategies import STRATEGIES
from .schedules.table import WEIGHT_FIELDS, Table
from .validation import validate_value

FORMAT = "dcw-schedule"
VERSION = 3
MAX_BYTES = 256 * 1024
SUFFIX = ".safetensors"

_KINDS: dict[str, type[Schedule]] = {kind.kind: kind for kind in (ClosedLoop, Table, *STRATEGIES)}
_ARRAYS = ("times", *WEIGHT_FIELDS)
# What a table of version 1 did not record.
_VERSION_1_DEFAULTS: dict[str, Any] = {"mu1": [], "mu2": [], "model": "", "loras": []}
_VERSION_1_DEFAULTS |= {"sampler_options": None, "cfg": None, "gain": None}
_PASTE_TRANSLATION = str.maketrans("“”", '""', "\ufeff\u200b")


def to_text(schedule: Schedule) -> str:
    return json.dumps(_to_document(schedule), separators=(",", ":"))


def from_text(text: str) -> Schedule:
    """Parse what `to_text` wrote, or raise a ValueError that calls it `table`, as its node does."""
    validate_value("table", text, str, max_length=MAX_BYTES)
    # Chat programs and web pages add fences, curly quotes and Unicode spaces to copied text.
    start, end = text.find("{"), text.rfind("}")
    text = text[start : end + 1] if 0 <= start < end else text
    text = _unwrap_lines(text.translate(_PASTE_TRANSLATION))
    if not text:
        raise ValueError("table is empty. Paste the table output of DCW Calibrate into it.")
    return _from_document("table", _parse_json("table", text))


def save(schedule: Schedule, directory: Path, stem: str, fingerprint: Tensor | None = None) -> Path:
    """Write `<stem>_00001.safetensors`, or the next free number, atomically.

    `fingerprint` is a tensor on the CPU that identifies what was calibrated.
    """
    from safetensors.numpy import save as encode

    document = _to_document(schedule)
    checksum = _compute_checksum(document)
    arrays = {key: np.array(document.pop(key), np.float64) for key in _ARRAYS if key in document}
    if fingerprint is not None:
        arrays["fingerprint"] = fingerprint.numpy()
    content = encode(arrays, metadata={FORMAT: json.dumps(document), "crc32": checksum})
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        temporary_path = Path(temporary_directory, "schedule")
        temporary_path.write_bytes(content)
        for number in count(1):
            path = directory / f"{stem}_{number:05}{SUFFIX}"
            # Lock the name first, since a rename would overwrite. Hard links, which do both at
            # once, do not exist on the exFAT drives that users keep models on.
            lock_path = path.with_suffix(".lock")
            try:
                lock_path.touch(exist_ok=False)
            except FileExistsError:
                continue
            try:
                if not os.path.lexists(path):
                    return temporary_path.replace(path)
            finally:
                lock_path.unlink()
    raise AssertionError("unreachable")


def load(path: Path) -> Schedule:
    """Read what `save` wrote. Raise ValueError if the file is invalid, or over MAX_BYTES."""
    from safetensors import SafetensorError, safe_open

    if path.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"{path.name} is larger than the limit of {MAX_BYTES // 1024} KiB for a DCW schedule."
        )
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            arrays = {key: file.get_tensor(key).tolist() for key in _ARRAYS if key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path.name} is truncated, or is not a safetensors file ({error})."
        ) from error
    header = _parse_json(path.name, metadata.get(FORMAT, "null"))
    document = {**header, **arrays} if isinstance(header, dict) else {}
    schedule = _from_document(path.name, document)
    if "crc32" in metadata:
        if metadata["crc32"] != _compute_checksum(document):
            raise ValueError(f"{path.name} is damaged: its checksum does not match its contents.")
    elif isinstance(schedule, Table) and _has_underflow(schedule):
        raise ValueError(f"{path.name} is damaged: it holds a weight that no fit can give.")
    return schedule


def load_fingerprint(path: Path) -> Tensor:
    """Return the `fingerprint` that was saved in a file that `load` accepts."""
    from safetensors.torch import load_file

    if (fingerprint := load_file(path).get("fingerprint")) is None:
        raise ValueError(f"{path.name} has no fingerprint.")
    return fingerprint


def _to_document(schedule: Schedule) -> dict[str, Any]:
    fields = dataclasses.asdict(schedule)
    return {"format": FORMAT, "version": VERSION, "kind": schedule.kind, **fields}


def _unwrap_lines(text: str) -> str:
    """Remove the line breaks and reply markers that mail adds to one line of JSON."""
    lines = [re.sub(r"^(> ?)+", "", line) for line in text.splitlines()]
    widths = [len(line) for line in lines]
    max_width = max(widths, default=0)
    hard_wrap_width = max_width if widths.count(max_width) > 1 else None
    fragments, quote_count = [], 0
    for line in lines:
        quote_count += line.count('"') - line.count('\\"')
        # Only in a string does it matter whether a break was inserted, or replaced a space.
        is_space = quote_count % 2 and len(line) != hard_wrap_width and not line.endswith("-")
        fragments.append(f"{line} " if is_space else line)
    # A text on one line was not wrapped, so its strings keep their repeated spaces.
    return re.sub(r"\s+" if len(lines) > 1 else r"\s", " ", "".join(fragments)).strip()


def _compute_checksum(document: Mapping[str, Any]) -> str:
    return str(zlib.crc32(json.dumps(document, sort_keys=True).encode()))


def _has_underflow(table: Table) -> bool:
    """Detect a flipped exponent bit. A fitted or typed weight is never below 1e-20."""
    rows = (row for term in WEIGHT_FIELDS for row in getattr(table, term))
    return any(0 < abs(weight) < 1e-20 for row in rows for weight in row)


def _parse_json(source: str, text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is truncated, or is not JSON ({error}).") from error


def _from_document(source: str, document: object) -> Schedule:
    if not isinstance(document, Mapping) or document.get("format") != FORMAT:
        raise ValueError(f"{source} is not a DCW schedule.")
    fields = {key: value for key, value in document.items() if key != "format"}
    version, kind = fields.pop("version", None), str(fields.pop("kind", None))
    if type(version) is not int or version < 1:
        raise ValueError(f"{source} has no valid format version: {version!r}.")
    if version > VERSION:
        raise ValueError(
            f"{source} has format version {version}, newer than this release reads ({VERSION}). "
            "Update dcw-sampling."
        )
    if kind not in _KINDS:
        raise ValueError(f"{source} holds an unknown kind of schedule, {kind!r}.")
    if version == 1 and kind == "table":
        fields.pop("sampler", None)  # Its kind, which the name implies.
        fields = _VERSION_1_DEFAULTS | fields
    if version < 3 and kind == "table":
        fields["is_residual"] = False
    # Every field is required, so that a later change of default cannot change a stored schedule.
    expected = {field.name for field in dataclasses.fields(_KINDS[kind])}
    for verb, names in (("lacks", expected - set(fields)), ("has", set(fields) - expected)):
        if names:
            raise ValueError(f"{source} is damaged: it {verb} the field {min(names)!r}.")
    try:
        return _KINDS[kind](**fields)
    except ValueError as error:
        raise ValueError(f"{source} is damaged: {error}") from error
