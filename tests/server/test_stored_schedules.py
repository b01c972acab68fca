import shutil

import pytest

from devtools.server import Graph, serve


@pytest.fixture(scope="module")
def server_with_extra_path(tmp_path_factory):
    """A server whose extra_model_paths.yaml has a `dcw` directory, and that directory."""
    root = tmp_path_factory.mktemp("extra")
    config = root / "extra_model_paths.yaml"
    config.write_text("mine:\n  dcw: schedules\n")
    with serve(arguments=["--extra-model-paths-config", str(config)]) as running:
        yield running, root / "schedules"


def create_save_function(server, prefix, low):
    graph = Graph()
    schedule = server.add_with_defaults(graph, "DCWScheduleConstant", {"low": low})
    key, _ = graph.add("DCWSaveSchedule", schedule=[schedule, 0], filename_prefix=prefix)
    return lambda: server.run_prompt(graph)[key]["text"][0]


def test_deleted_file_is_saved_again(server_with_extra_path):
    server, directory = server_with_extra_path
    save, name = create_save_function(server, "again/a", low=0.01), "again/a_00001.safetensors"
    assert save() == f"Saved as {name}"
    shutil.rmtree(directory)
    assert save() == f"Saved as {name}"
    assert save() == f"Already saved as {name}"
    (directory / name).unlink()
    assert save() == f"Saved as {name}"
    assert (directory / name).is_file()


def test_schedules_load_from_the_extra_path_and_the_default_directory(server_with_extra_path):
    server, directory = server_with_extra_path
    create_save_function(server, "moved", low=0.02)()
    create_save_function(server, "unmoved", low=0.03)()
    (server.base_directory / "models/dcw").mkdir(parents=True)
    shutil.move(directory / "moved_00001.safetensors", server.base_directory / "models/dcw")
    options = server.get_node_info("DCWLoadSchedule")["input"]["required"]["schedule_name"][1][
        "options"
    ]
    for name, low in (("moved_00001.safetensors", 0.02), ("unmoved_00001.safetensors", 0.03)):
        assert name in options
        graph = Graph()
        load, _ = graph.add("DCWLoadSchedule", schedule_name=name)
        key, _ = graph.add("PreviewAny", source=[load, 1])
        assert f'"low":{low}' in server.run_prompt(graph)[key]["text"][0]
