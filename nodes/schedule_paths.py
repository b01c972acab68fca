"""Paths of schedule files: in any `dcw` directory of extra_model_paths.yaml, then `models/dcw`.

A file's name is its path relative to one of these directories, always with forward slashes.
"""

import re
import time
from pathlib import Path, PureWindowsPath

import folder_paths

from ..dcw_core.storage import SUFFIX

_MODEL_TYPE = "dcw"
# The characters that Windows forbids in a name, so that workflows are portable.
_FORBIDDEN_CHARACTER = re.compile(r'[<>:"|?*\x00-\x1f]')
_DATE_FIELDS = {"M": "tm_mon", "d": "tm_mday", "h": "tm_hour", "m": "tm_min", "s": "tm_sec"}

folder_paths.add_model_folder_path(_MODEL_TYPE, str(Path(folder_paths.models_dir, _MODEL_TYPE)))


def get_output_directory() -> Path:
    """Return the directory for new files. It may not exist yet."""
    return Path(folder_paths.get_folder_paths(_MODEL_TYPE)[0]).resolve()


def list_names() -> list[str]:
    # ComfyUI's cached list raises after a directory in it is deleted.
    roots = folder_paths.get_folder_paths(_MODEL_TYPE)
    found = (name for root in roots for name in folder_paths.recursive_search(root)[0])
    return sorted({Path(name).as_posix() for name in found if name.endswith(SUFFIX)})


def find_file(name: str) -> Path | None:
    """Return the path of `name` in the first directory that contains it."""
    relative_path = _normalize_name(name)
    found = relative_path and folder_paths.get_full_path(_MODEL_TYPE, relative_path)
    return Path(found) if found else None


def resolve_prefix(filename_prefix: str) -> Path:
    """Return the directory and stem for `filename_prefix`, with its dates expanded."""
    prefix = re.sub(r"%date:([^%]*)%", lambda match: _format_date(match[1]), filename_prefix)
    if found := _FORBIDDEN_CHARACTER.search(prefix):
        raise ValueError(f"filename_prefix contains {found[0]!r}, which is invalid in a file name.")
    relative_path = _normalize_name(prefix)
    if relative_path is None:
        raise ValueError(f"filename_prefix must name a file inside models/dcw, not {prefix!r}.")
    path = get_output_directory()
    # Part by part, since newer ComfyUI versions refuse a path through a symlink.
    for part in relative_path.split("/"):
        path /= folder_paths.get_save_image_path(part, str(path))[1]
    return path


def _normalize_name(name: str) -> str | None:
    """Return None if `name` escapes the directory. The user's own symlinks are allowed."""
    # Windows accepts both slashes, and drops a part's trailing dots and spaces.
    path = PureWindowsPath(name)
    has_parent_reference = any(not part.strip(". ") for part in path.parts)
    return None if has_parent_reference or path.anchor or not path.name else path.as_posix()


def _format_date(pattern: str) -> str:
    """Expand `%date:…%`, which the frontend does only for the built-in save nodes."""
    now = time.localtime()

    def format_field(match: re.Match[str]) -> str:
        if match[0][0] == "y":
            return str(now.tm_year)[-len(match[0]) :]
        return str(getattr(now, _DATE_FIELDS[match[0][0]])).zfill(len(match[0]))

    return re.sub("yyyy|yy|MM?|dd?|hh?|mm?|ss?", format_field, pattern)
