import comfy.samplers
import pytest
import torch

from devtools.comfyui import execute_node, get_node_class, import_package_module
from devtools.denoisers import create_gaussian_model
from devtools.runs import create_run_inputs, sample_latent

core = import_package_module("dcw_core")


@pytest.fixture
def run_plot(drawn_charts):
    def run_plot(model, sampler="euler", sigmas=None, **inputs):
        run = create_run_inputs(model, {}, sampler, sigmas)
        execute_node(
            "DCWSchedulePlot", model=model, sampler=run["sampler"], sigmas=run["sigmas"], **inputs
        )
        return drawn_charts[-1]

    return run_plot


@pytest.fixture(autouse=True)
def clear_run_log():
    import_package_module("nodes.runtime.run_log").logged_runs.clear()


def get_shown_weights(chart):
    """As [term, band, step], the low band first."""
    return torch.tensor([list(panel.lines.values()) for panel in chart.panels])


@pytest.fixture
def assert_applied(latent, monkeypatch):
    """Compares a chart with the fixed weights that a real run passes to the band projection."""
    tracker = import_package_module("nodes.hook.step_tracker").StepTracker
    begin, applied = tracker.begin_step, []

    def count_step(self, x, *rest):
        applied.append(torch.zeros_like(applied[0]))
        begin(self, x, *rest)

    def record_weights(self, x, terms, weights, **_):
        used = torch.tensor(weights[: len(terms)]).flip(1)
        applied[-1][: len(used)] = used
        return x

    def check(chart, model, *args, **options):
        shown = get_shown_weights(chart)
        applied[:] = [torch.zeros(shown.shape[:2])]
        monkeypatch.setattr(tracker, "begin_step", count_step)
        monkeypatch.setattr(core.layout.LatentLayout, "add_bands", record_weights)
        sample_latent(model, latent, *args, **options)
        assert shown.abs().max() > 0.005
        torch.testing.assert_close(shown, torch.stack(applied[1:], dim=-1))

    return check


@pytest.mark.parametrize(("node_id", "step_count"), [("DCWApply", 12), ("DCWAccelerate", 6)])
def test_plot_shows_the_weights_of_the_latest_run(model, latent, run_plot, node_id, step_count):
    patched, outputs = execute_node(node_id, model=model), []
    sigmas = execute_node("BasicScheduler", model=model, scheduler="simple", steps=12)
    get_fingerprint = get_node_class("DCWSchedulePlot").fingerprint_inputs
    sample_latent(patched, latent, sigmas=sigmas, cfg=3.0, seed=1)
    before = get_fingerprint()
    controller = core.controller.network.load_controller(model.load_device)
    with controller.register_forward_hook(lambda *call: outputs.append(call[-1].mean(0).cpu())):
        sample_latent(patched, latent, sigmas=sigmas, cfg=7.0, seed=2)
    assert get_fingerprint() != before
    chart = run_plot(patched, sigmas=sigmas)
    assert chart.title == f"euler, {step_count} steps"
    expected = torch.stack(outputs).permute(2, 1, 0).flip(1)
    torch.testing.assert_close(get_shown_weights(chart), expected)


def test_plot_reports_the_logged_run_instead_of_inferring_a_skip(model, latent, run_plot):
    patched = execute_node("DCWApply", model=model)
    assert "has not yet sampled" in run_plot(patched).note
    assert "distilled" not in run_plot(patched).note
    sample_latent(patched, latent, cfg=7.0)
    assert "Corrected 6 of 6 steps" in run_plot(patched).note
    assert "cannot change a finished run" in run_plot(patched, strength=0.5).note
    assert "has not yet sampled" in run_plot(patched, "dpmpp_2m").note


def test_plot_strength_scales_an_upstream_schedule(model, run_plot, constant_schedule):
    patched = execute_node("DCWApply", model=model, schedule=constant_schedule, strength=2.0)
    upstream, scaled = (
        get_shown_weights(run_plot(patched, strength=strength)) for strength in (1.0, 0.5)
    )
    torch.testing.assert_close(upstream, 4 * scaled)
    assert scaled.any()


def test_plot_prefers_its_schedule_input_and_skips_increasing_steps(
    model, run_plot, assert_applied, constant_schedule, caplog
):
    caplog.set_level("INFO", "dcw-sampling")
    sigmas = torch.tensor([0.9, 0.6, 0.7, 0.4, 0.2, 0.0])
    chart = run_plot(
        execute_node("DCWApply", model=model),
        "euler",
        sigmas,
        schedule=constant_schedule,
        strength=0.5,
    )
    assert "strength 0.5 of the constant schedule" in caplog.messages[-1]
    corrected = execute_node("DCWApply", model=model, schedule=constant_schedule, strength=0.5)
    assert_applied(chart, corrected, "euler", sigmas)


def test_plot_omits_unavailable_history_terms(model, run_plot, assert_applied):
    rows, sigmas = [[0.1, 0.2]] * 3, torch.tensor([0.9, 0.6, 0.3, 0.0])
    get_flow_time = (
        import_package_module("nodes.runtime.context").read_conditions(model).get_flow_time
    )
    times = [get_flow_time(sigma) for sigma in sigmas.tolist()]
    table = core.Table(times=times, lambdas=rows, mu1=rows, mu2=rows, sampler_name="euler")
    sampler = execute_node(
        "DCWSampler", sampler=create_run_inputs(model, {})["sampler"], schedule=table
    )
    assert_applied(run_plot(model, sampler, sigmas), model, sampler, sigmas)


def test_plot_shows_the_skip_reason(model, latent, run_plot):
    patched = execute_node("DCWApply", model=model)
    off_sampler = execute_node("DCWSampler", sampler=execute_node("KSamplerSelect"), strength=0.0)
    for sampler, cfg in (("euler", 1.0), ("lcm", 5.0)):
        sample_latent(patched, latent, sampler, cfg=cfg)
    adaptive = {"schedule": execute_node("DCWScheduleVariance")}
    for chart, reason in (
        (run_plot(execute_node("DCWApply", model=patched, strength=0.0).clone()), "strength is 0"),
        (run_plot(patched, off_sampler), "strength is 0"),
        (run_plot(patched), "set model_kind to ordinary"),
        (run_plot(patched, "lcm"), "Choose another sampler"),
        *((run_plot(model, "euler", torch.ones(n), **adaptive), "two steps") for n in range(3)),
    ):
        assert "Skipped" in chart.note
        assert reason in chart.note
        assert not get_shown_weights(chart).any()


def test_plot_notes_when_its_weights_are_approximate(run_plot, constant_schedule):
    model, variance = create_gaussian_model(), execute_node("DCWScheduleVariance")
    assert (
        "later stage" in run_plot(model, "euler", torch.linspace(3, 0, 6), schedule=variance).note
    )
    assert "later stage" not in run_plot(model, schedule=variance).note
    assert "only a guide" in run_plot(model, "dpm_adaptive", schedule=constant_schedule).note


def test_display_names_equal_the_built_in_sampler_names():
    names, get_display_name = (
        comfy.samplers.SAMPLER_NAMES,
        import_package_module("nodes.hook.samplers").get_display_name,
    )
    assert [get_display_name(comfy.samplers.sampler_object(name)) for name in names] == names


@pytest.mark.parametrize(("saved", "used"), [("unipc", "uni_pc"), ("euler", "ddim")])
def test_table_matches_its_sampler_under_an_equivalent_name(run_plot, saved, used):
    table = core.Table(times=[0.9, 0.7, 0.25], lambdas=[[0.1, 0.2]] * 2, sampler_name=saved)
    run = {"sigmas": torch.tensor([0.9, 0.7, 0.25, 0.0]), "schedule": table}
    assert run_plot(create_gaussian_model("FLOW"), used, **run).panels[0].lines["shapes"] == [
        0.2,
        0.2,
        0,
    ]
    assert (
        "for another sampler" in run_plot(create_gaussian_model("FLOW"), "uni_pc_bh2", **run).note
    )
