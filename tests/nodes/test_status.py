"""Without a server, a status goes to the log. tests/server has the tests with one."""

from devtools.comfyui import get_node_class, import_package_module

Status = import_package_module("nodes.status").Status


def test_without_a_server_or_a_node_id_every_run_is_logged(caplog):
    caplog.set_level("INFO", "dcw-sampling")
    status = Status.from_node(get_node_class("DCWApply").PREPARE_CLASS_CLONE(None))
    status.show("Saved 100%")
    status.report("Skipped")
    status.report("Skipped")
    status.report("Corrected.", 1e-6)
    assert caplog.messages == [
        "DCW: Saved 100%",
        "DCW: Skipped",
        "DCW: Skipped",
        "DCW: Corrected. Its largest step moved the latent by under 0.1%.",
    ]
