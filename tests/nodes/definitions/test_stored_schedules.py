import shutil
import time
from pathlib import Path

import folder_paths
import pytest
from hypothesis import given
from hypothesis import strategies as st

from devtools.comfyui import execute_node, get_node_class, get_node_outputs, get_widget_defaults


@pytest.fixture
def directory(tmp_path, monkeypatch):
    directory = tmp_path / "models/dcw"
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "dcw", ([str(directory)], set()))
    monkeypatch.setattr(
        time, "localtime", lambda *_: time.struct_time((2031, 3, 7, 9, 5, 42, 0, 0, 0))
    )
    return directory


@pytest.fixture
def get_status(caplog):
    """Returns the status of the last node."""
    caplog.set_level("INFO", "dcw-sampling")
    return lambda: caplog.messages[-1].removeprefix("DCW: ")


def save_schedule(schedule, prefix):
    return execute_node("DCWSaveSchedule", schedule=schedule, filename_prefix=prefix)


def list_files(directory):
    return sorted(f.relative_to(directory).as_posix() for f in directory.rglob("*") if f.is_file())


@pytest.mark.parametrize(
    ("prefix", "name"),
    [
        ("mine", "mine_00001"),
        (" mine.safetensors\n", "mine_00001"),
        ("flux\\euler v1.5", "flux/euler v1.5_00001"),
        ("flux/", "flux/schedule_00001"),
        ("", "schedule_00001"),
        ("夜 100%", "夜 100%_00001"),
        ("./a//b", "a/b_00001"),
        ("%year%/%month%-%day% %hour%%minute%%second%", "2031/03-07 090542_00001"),
        ("%date:yyyy-MM-dd%/euler", "2031-03-07/euler_00001"),
        ("%date:yy/M.d% at %date:h-m-s hhmmss%", "31/3.7 at 9-5-42 090542_00001"),
    ],
)
def test_saved_schedule_loads_under_its_expanded_name(
    directory, get_status, constant_schedule, prefix, name
):
    table = save_schedule(constant_schedule, prefix)
    assert get_status() == f"Saved as {name}.safetensors"
    assert execute_node("DCWScheduleTable", table=table) == constant_schedule
    assert get_widget_defaults("DCWLoadSchedule") == {"schedule_name": f"{name}.safetensors"}
    for spelling in (name, name.replace("/", "\\")):
        loaded = get_node_outputs("DCWLoadSchedule", schedule_name=f"{spelling}.safetensors")
        assert loaded == (constant_schedule, table)
    assert "constant" in constant_schedule.describe()
    assert constant_schedule.describe() in get_status()


@pytest.mark.parametrize(
    "prefix",
    ["../x", "a/../../x", "..\\x", ".. /x", "%date:..%/x", "{root}/x", "\\x", "C:\\x", ".", "a\0",
     "x" * 200, "%date:hh:mm%"],
)  # fmt: skip
def test_invalid_prefix_is_rejected_and_writes_no_file(
    directory, tmp_path, constant_schedule, prefix
):
    with pytest.raises(ValueError, match="filename_prefix"):
        save_schedule(constant_schedule, prefix.format(root=tmp_path))
    assert not list(tmp_path.iterdir())


@given(
    pieces=st.lists(st.sampled_from(["a", ".", "..", "/", "\\", " ", "%date:", "%"]), max_size=7)
)
def test_any_prefix_is_rejected_or_saves_one_loadable_file(
    directory, tmp_path, constant_schedule, pieces
):
    shutil.rmtree(directory, ignore_errors=True)
    try:
        save_schedule(constant_schedule, "".join(pieces))
    except ValueError:
        assert set(pieces) - {"a"}, "An alphabetic prefix was rejected."
        assert list_files(tmp_path) == []
    else:
        name = get_widget_defaults("DCWLoadSchedule")["schedule_name"]
        assert list_files(tmp_path) == [f"models/dcw/{name}"]
        assert execute_node("DCWLoadSchedule", schedule_name=name) == constant_schedule


@pytest.mark.parametrize("link", ["models/dcw", "models/dcw/shared"])
def test_linked_directory_is_followed(directory, tmp_path, constant_schedule, link):
    (tmp_path / "drive").mkdir()
    (tmp_path / link).parent.mkdir(parents=True)
    (tmp_path / link).symlink_to(tmp_path / "drive")
    save_schedule(constant_schedule, "shared/x")
    assert len(list_files(tmp_path / "drive")) == 1
    assert get_widget_defaults("DCWLoadSchedule") == {"schedule_name": "shared/x_00001.safetensors"}
    assert execute_node("DCWLoadSchedule") == constant_schedule


def test_saving_the_same_schedule_again_writes_no_file(directory, get_status, constant_schedule):
    directory.mkdir(parents=True)
    (directory / "b41_00001.safetensors").write_text("damaged")
    save_schedule(constant_schedule, "b40")
    for prefix in ("b40", "b%second%"):
        save_schedule(constant_schedule, prefix)
        assert get_status() == "Already saved as b40_00001.safetensors"
    save_schedule(execute_node("DCWScheduleVariance"), "b40")
    assert list_files(directory) == [
        f"b{stem}.safetensors" for stem in ("40_00001", "40_00002", "41_00001")
    ]


@pytest.mark.parametrize(("prefix", "stem"), [("mine", "mine"), ("%date:yyyy%", "2031")])
def test_copy_under_another_name_does_not_prevent_saving(
    directory, constant_schedule, prefix, stem
):
    save_schedule(constant_schedule, "auto/fit")
    save_schedule(constant_schedule, prefix)
    shutil.rmtree(directory / "auto")
    assert (
        execute_node("DCWLoadSchedule", schedule_name=f"{stem}_00001.safetensors")
        == constant_schedule
    )


def test_saved_fit_contains_no_directory_names(directory):
    text = (Path(__file__).parents[2] / "fixtures/schedule_v2.json").read_text()
    fit = execute_node("DCWScheduleTable", table=text.replace('"loras":["', '"loras":["private/'))
    assert fit.loras == ("private/détail.safetensors",)
    assert "private" not in save_schedule(fit, "mine")
    saved = execute_node("DCWLoadSchedule")
    assert (saved.model, saved.loras) == ("v1-5.safetensors", ("détail.safetensors",))
    assert saved.lambdas == fit.lambdas


def test_new_file_never_shadows_one_in_another_directory(directory, tmp_path, constant_schedule):
    save_schedule(constant_schedule, "a")
    folder_paths.add_model_folder_path("dcw", str(tmp_path / "first"), is_default=True)
    save_schedule(execute_node("DCWScheduleVariance"), "a")
    assert list_files(tmp_path / "first") == ["a_00002.safetensors"]
    assert execute_node("DCWLoadSchedule", schedule_name="a_00001.safetensors") == constant_schedule


def test_combo_lists_only_schedules_and_handles_a_deleted_directory(directory, constant_schedule):
    save_schedule(constant_schedule, "b")
    (directory / "a.txt").touch()
    assert get_widget_defaults("DCWLoadSchedule") == {"schedule_name": "b_00001.safetensors"}
    shutil.rmtree(directory)
    assert get_widget_defaults("DCWLoadSchedule") == {}


@pytest.mark.parametrize("prefix", ["notes/x", "notes/deeper/x"])
def test_conflicting_file_is_reported_and_not_overwritten(directory, constant_schedule, prefix):
    directory.mkdir(parents=True)
    (directory / "notes").write_text("mine")
    with pytest.raises(ValueError, match=f"filename_prefix '{prefix}' cannot be saved"):
        save_schedule(constant_schedule, prefix)
    assert (directory / "notes").read_text() == "mine"


@pytest.mark.parametrize("name", ["../dcw/{}", "../{}", "/{}", "missing{}", __file__, "", "a\0"])
def test_invalid_schedule_name_is_rejected(directory, constant_schedule, name):
    save_schedule(constant_schedule, "x")
    name = name.format("x_00001.safetensors")
    assert "schedule_name" in get_node_class("DCWLoadSchedule").validate_inputs(name)
    with pytest.raises(ValueError, match="schedule_name"):
        execute_node("DCWLoadSchedule", schedule_name=name)


def test_corrupt_file_error_names_the_widget(directory):
    directory.mkdir(parents=True)
    (directory / "x.safetensors").write_text("cut")
    with pytest.raises(ValueError, match=r"schedule_name .* x\.safetensors is truncated"):
        execute_node("DCWLoadSchedule")


def test_changed_file_is_read_again(directory, constant_schedule):
    save_schedule(constant_schedule, "a")
    save_schedule(execute_node("DCWScheduleVariance"), "a")
    fingerprint = get_node_class("DCWLoadSchedule").fingerprint_inputs
    before = fingerprint("a_00001.safetensors")
    Path(directory / "a_00002.safetensors").replace(directory / "a_00001.safetensors")
    assert fingerprint("a_00001.safetensors") != before


def test_unedited_table_is_the_default():
    assert execute_node("DCWScheduleTable").kind == "default"
