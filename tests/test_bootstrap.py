"""devtools/bootstrap.py reuses a virtual environment only if this Python version created it."""

from devtools.bootstrap import is_venv_reusable, prepare_venv


def test_venv_of_another_python_is_replaced_and_the_new_one_is_reused(tmp_path):
    interpreter, marker = tmp_path / "bin/python", tmp_path / "marker"
    interpreter.parent.mkdir()
    interpreter.write_text("#!/bin/sh\necho 3.11.7\n")
    interpreter.chmod(0o755)
    marker.touch()
    prepare_venv(tmp_path)
    assert not marker.exists()

    marker.touch()
    prepare_venv(tmp_path)
    assert marker.exists()


def test_venv_whose_python_was_uninstalled_is_not_reusable(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(tmp_path / "uninstalled/python3.11")
    assert not is_venv_reusable(tmp_path)
