"""Nodes that store a schedule: as text inside the workflow, or as a file under `models/dcw/`."""

import hashlib
import re
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from comfy_api.latest import io, ui

from ...dcw_core import DEFAULT, Schedule, Table, storage
from ...dcw_core.validation import validate_value
from .. import schedule_paths
from ..status import Status
from . import inputs
from .inputs import CATEGORY, create_status_fields, validate_sockets

_MAX_PREFIX_LENGTH = 100


class DCWScheduleTable(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWScheduleTable",
            display_name="DCW Schedule (Table)",
            category=f"{CATEGORY}/schedules",
            description="Holds a calibrated schedule as text, so that the workflow is one file.",
            inputs=[
                io.String.Input(
                    "table",
                    multiline=True,
                    dynamic_prompts=False,
                    default=storage.to_text(DEFAULT),
                    tooltip="Paste the table output of DCW Calibrate, Save Schedule or Load "
                    "Schedule here. Until then it holds the default schedule.",
                )
            ],
            outputs=[inputs.ScheduleSocket.Output(tooltip="The schedule that the text describes.")],
            **create_status_fields(),
        )

    @classmethod
    def execute(cls, table: str) -> Any:
        schedule = storage.from_text(table)
        Status.from_node(cls).show(f"Gives the {schedule.describe()}.")
        return io.NodeOutput(schedule)


class DCWSaveSchedule(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWSaveSchedule",
            display_name="DCW Save Schedule",
            category=f"{CATEGORY}/calibration",
            description="Saves a schedule as a small file in models/dcw. It never overwrites.",
            inputs=[
                inputs.ScheduleSocket.Input("schedule", tooltip="The schedule to save."),
                io.String.Input(
                    "filename_prefix",
                    default="schedule",
                    tooltip="Any name, such as flux/euler_10 or %date:yyyy-MM-dd%/euler; a number "
                    "is added. The default is schedule.",
                ),
            ],
            outputs=[_create_table_output()],
            is_output_node=True,
            **create_status_fields(),
        )

    @classmethod
    def fingerprint_inputs(cls, **values: Any) -> float:
        """Disable caching. ComfyUI passes no linked input here, so the file cannot be checked."""
        return float("nan")  # A new object, since the cache matches `math.nan` by identity.

    @classmethod
    @validate_sockets
    def execute(cls, schedule: Schedule, filename_prefix: str) -> Any:
        validate_value("filename_prefix", filename_prefix, str, max_length=_MAX_PREFIX_LENGTH)
        prefix = filename_prefix.strip().removesuffix(storage.SUFFIX)
        if not prefix or prefix.endswith(("/", "\\")):
            prefix += "schedule"
        schedule = _remove_directory_names(schedule)
        table = storage.to_text(schedule)
        if name := _find_saved_copy(table, prefix):
            status = f"Already saved as {name}"
        else:
            status = f"Saved as {_save_new_file(schedule, prefix)}"
        Status.from_node(cls).show(status)
        return io.NodeOutput(table, ui=ui.PreviewText(status))


class DCWLoadSchedule(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWLoadSchedule",
            display_name="DCW Load Schedule",
            category=f"{CATEGORY}/calibration",
            description="Loads a schedule that DCW Save Schedule put in models/dcw.",
            inputs=[
                io.Combo.Input(
                    "schedule_name",
                    options=schedule_paths.list_names(),
                    tooltip="Any file in models/dcw. Press R to see one that you have just saved.",
                )
            ],
            outputs=[
                inputs.ScheduleSocket.Output(tooltip="The saved schedule."),
                _create_table_output(),
            ],
            **create_status_fields(),
        )

    @classmethod
    def validate_inputs(cls, schedule_name: str | None) -> bool | str:
        """Replace ComfyUI's combo validation, which refuses a name saved with backslashes."""
        try:
            return schedule_name is None or bool(_find_existing_file(schedule_name))
        except ValueError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, schedule_name: str) -> str:
        with _find_existing_file(schedule_name).open("rb") as file:
            return hashlib.sha256(file.read(storage.MAX_BYTES + 1)).hexdigest()

    @classmethod
    def execute(cls, schedule_name: str) -> Any:
        path = _find_existing_file(schedule_name)
        try:
            schedule = storage.load(path)
        except (OSError, ValueError) as error:
            raise ValueError(f"schedule_name cannot be loaded: {error}") from error
        Status.from_node(cls).show(f"Loaded: {schedule.describe()}")
        return io.NodeOutput(schedule, storage.to_text(schedule))


def _create_table_output() -> Any:
    return io.String.Output(
        display_name="table", tooltip="The schedule as text, to paste into DCW Schedule (Table)."
    )


def _remove_directory_names(schedule: Schedule) -> Schedule:
    """Fits of release 0.2.0 record the user's model directories, which a shared file must not."""
    if not isinstance(schedule, Table):
        return schedule
    models = [PureWindowsPath(path).name for path in schedule.model.split(" + ")]
    loras = tuple(PureWindowsPath(path).name for path in schedule.loras)
    return replace(schedule, model=" + ".join(models), loras=loras)


def _find_saved_copy(table: str, prefix: str) -> str | None:
    """Find the file in which an earlier run saved `table` under `prefix`, on any date."""
    literal_parts = re.split("%[^%]*%", PureWindowsPath(prefix).as_posix())
    pattern = re.compile("[^a-z]*".join(map(re.escape, literal_parts)) + r"_\d+\.\w+")
    for name in filter(pattern.fullmatch, schedule_paths.list_names()):
        with suppress(OSError, ValueError):  # A damaged file is no copy.
            if storage.to_text(storage.load(_find_existing_file(name))) == table:
                return name
    return None


def _save_new_file(schedule: Schedule, prefix: str) -> str:
    """Write a new file, and return its name."""
    existing_names = schedule_paths.list_names()
    try:
        target = schedule_paths.resolve_prefix(prefix)
        with ExitStack() as cleanup:
            while True:
                path = storage.save(schedule, target.parent, target.name)
                name = path.relative_to(schedule_paths.get_output_directory()).as_posix()
                if name not in existing_names:
                    return name
                # It would shadow the file of that name in another directory.
                cleanup.callback(path.unlink)
    except OSError as error:
        raise ValueError(f"filename_prefix {prefix!r} cannot be saved: {error}") from error


def _find_existing_file(schedule_name: object) -> Path:
    path = schedule_paths.find_file(str(schedule_name))
    if path is None:
        raise ValueError(
            f"schedule_name: there is no {schedule_name} in models/dcw. Choose another, or make "
            "one with DCW Calibrate and DCW Save Schedule."
        )
    return path


NODES = (DCWScheduleTable, DCWSaveSchedule, DCWLoadSchedule)
