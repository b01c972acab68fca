import re
from itertools import pairwise, product

import pytest
import torch

from devtools.comfyui import execute_node, get_node_class
from devtools.denoisers import create_gaussian_model
from devtools.runs import sample_latent

WIDGETS = {
    "linear": ("steps", "beta_start", "beta_end", "timesteps"),
    "cosine": ("steps", "cosine_offset", "timesteps"),
    "log_snr": ("steps", "log_snr_max", "log_snr_min"),
}
pytestmark = pytest.mark.usefixtures("drawn_charts")  # Drawing takes most of the node's time.


def get_suggested_values(name):
    """A widget's default, and the limits of the range that its tooltip gives."""
    _, options = get_node_class("DCWNoiseSchedule").INPUT_TYPES()["required"][name]
    limits = re.search(r"try (\S+) to (\S+)\.$", options["tooltip"]).groups()
    return {options["default"], *map(type(options["default"]), limits)}


@pytest.mark.parametrize("kind", WIDGETS)
def test_suggested_values_have_an_error_near_the_built_in_scheduler(model, kind, caplog):
    caplog.set_level("INFO", "dcw-sampling")
    latent = {"samples": torch.zeros(8, 4, 16, 16)}
    reference = sample_latent(model, latent, "dpmpp_2m", steps=60)
    baseline_error = (sample_latent(model, latent, scheduler="normal", steps=10) - reference).std()
    for values in product(*map(get_suggested_values, WIDGETS[kind])):
        widgets = dict(zip(WIDGETS[kind], values, strict=True))
        sigmas = execute_node("DCWNoiseSchedule", model=model, kind=kind, **widgets)
        assert sigmas[0] == model.get_model_object("model_sampling").sigma_max, widgets
        # A start far below full noise is three to four times the error of the built-in scheduler.
        assert (
            sample_latent(model, latent, sigmas=sigmas) - reference
        ).std() < 1.3 * baseline_error, widgets
    assert "Sigmas from" in caplog.text
    assert "grey" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [("linear", "beta_end", 0.002), ("linear", "timesteps", 10), ("log_snr", "log_snr_min", -2)],
)
def test_low_initial_sigma_is_returned_with_a_warning(model, caplog, kind, name, value):
    caplog.set_level("INFO", "dcw-sampling")
    sigmas = execute_node("DCWNoiseSchedule", model=model, kind=kind, **{name: value})
    assert sigmas[0] < 0.8 * model.get_model_object("model_sampling").sigma_max
    assert re.search(f"grey.*{name}", caplog.text)


@pytest.mark.parametrize(
    ("kind", "widgets", "advice"),
    [
        ("log_snr", {"log_snr_max": -10, "log_snr_min": -20}, "Raise log_snr_max"),
        ("log_snr", {"log_snr_max": 20, "log_snr_min": 10}, "Lower log_snr_min"),
        ("log_snr", {"log_snr_max": -7}, "log_snr_max .* above log_snr_min"),
        ("linear", {"beta_start": 0.999}, "Lower beta_start"),
        ("linear", {"beta_start": 1e-7, "beta_end": 1e-7}, "Raise beta_end"),
    ],
)
def test_error_names_the_widget_to_change(kind, widgets, advice):
    with pytest.raises(ValueError, match=advice):
        execute_node("DCWNoiseSchedule", model=create_gaussian_model(), kind=kind, **widgets)


@pytest.mark.parametrize("kind", ["linear", "cosine", "log_snr"])
def test_noise_schedule_is_within_the_model_range(model, latent, kind):
    sigmas = execute_node("DCWNoiseSchedule", model=model, kind=kind, steps=12)
    sampling = model.get_model_object("model_sampling")
    assert (len(sigmas), sigmas[-1], sigmas.dtype) == (13, 0, torch.float32)
    assert all(a > b for a, b in pairwise(sigmas))
    assert sampling.sigma_min <= sigmas[-2] < sigmas[0] <= sampling.sigma_max
    assert 0.5 < sample_latent(model, latent, sigmas=sigmas).std() < 2


def test_noise_schedule_converts_to_eps_and_flow_sigmas():
    linear = {"beta_start": 0.1, "beta_end": 0.4, "timesteps": 4, "steps": 4}
    ratios = (1 / torch.tensor([0.3024, 0.504, 0.72, 0.9, 1.0]) - 1).sqrt()
    for model_type, expected in (("EPS", ratios), ("FLOW", ratios / (1 + ratios))):
        sigmas = execute_node("DCWNoiseSchedule", model=create_gaussian_model(model_type), **linear)
        torch.testing.assert_close(sigmas, expected)
