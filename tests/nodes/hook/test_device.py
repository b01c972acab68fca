"""The hook and the sampling nodes on a device other than the CPU."""

import warnings
from functools import partial

import comfy.k_diffusion.sampling
import comfy.model_management
import comfy.samplers
import pytest
import torch

from devtools.comfyui import execute_node
from devtools.denoisers import create_gaussian_model
from devtools.runs import run_ksampler, sample_latent
from support.assertions import is_changed
from support.simulated_device import DEVICE, SimulatedDevice
from support.step_recorder import StepRecorder

CUSTOM_GRID_SAMPLERS = ["dpm_fast", "dpm_adaptive"]


class CudaSyncCounter(warnings.catch_warnings):
    """Counts the reads and copies that synchronise with a real GPU."""

    def __enter__(self):
        self._caught = super().__enter__()
        torch.cuda.set_sync_debug_mode("warn")
        return self

    def __exit__(self, *error):
        torch.cuda.set_sync_debug_mode("default")
        super().__exit__(*error)

    def load_model(self, model):
        comfy.model_management.load_models_gpu([clone := model.clone()])
        self._caught.clear()
        return clone

    @property
    def read_count(self):
        return sum("synchronizing" in str(warning.message) for warning in self._caught)


Device = (
    partial(CudaSyncCounter, record=True, action="always")
    if torch.cuda.is_available()
    else SimulatedDevice
)


def run_on_device(run, steps):
    """The result of `run(model, steps)`, and its number of device synchronisations."""
    model = create_gaussian_model("FLOW")
    with Device() as device:
        return run(device.load_model(model), steps), device.read_count


def assert_no_step_synchronises(actual, baseline):
    (result, short), (_, long) = run_on_device(actual, 4), run_on_device(actual, 8)
    (uncorrected, baseline_short), (_, baseline_long) = (run_on_device(baseline, n) for n in (4, 8))
    assert is_changed(result, uncorrected)
    assert not torch.allclose(result, uncorrected)
    assert short - baseline_short == long - baseline_long
    torch.testing.assert_close(result, actual(create_gaussian_model("FLOW"), 4))


@pytest.fixture(autouse=True)
def device_independent_noise(monkeypatch):
    """ComfyUI seeds a sampler's noise differently on the CPU, and a GPU has another generator."""

    def create_noise_sampler(x, *_, **__):
        generator = torch.Generator().manual_seed(1)
        return lambda *_: torch.randn(x.shape, generator=generator).to(x)

    for name in ("default_noise_sampler", "BrownianTreeNoiseSampler"):
        monkeypatch.setattr(comfy.k_diffusion.sampling, name, create_noise_sampler)


def test_simulated_device_rejects_mixed_devices_and_counts_reads():
    with SimulatedDevice() as device:
        x = torch.ones(3, device=DEVICE) * torch.tensor(2.0)
        with pytest.raises(RuntimeError, match="on the CPU and on the simulated device"):
            x + torch.ones(3)
        with pytest.raises(TypeError, match="no float64"):
            x.double()
        assert (x.device, x.to(x.device) is x, device.read_count) == (DEVICE, True, 0)
        assert (float(x[0]), (x.cpu() + torch.ones(3)).tolist(), device.read_count) == (
            2,
            [3] * 3,
            2,
        )


@pytest.mark.parametrize(
    "name", [n for n in comfy.samplers.SAMPLER_NAMES if n not in CUSTOM_GRID_SAMPLERS]
)
def test_no_step_of_the_hook_synchronises_with_the_device(latent, name):
    assert_no_step_synchronises(
        lambda model, steps: sample_latent(
            StepRecorder().attach_to(model), latent, name, steps=steps
        ),
        lambda model, steps: sample_latent(model, latent, name, steps=steps),
    )


@pytest.mark.parametrize("wavelet", ["haar", "db2"])
@pytest.mark.parametrize(
    "node_id", ["DCWApply", "DCWSampler", "DCWKSampler", "DCWKSamplerAdvanced"]
)
def test_sampling_nodes_do_not_synchronise_per_step(image_latent, node_id, wavelet):
    masked = {**image_latent, "noise_mask": torch.linspace(0, 1, 16).expand(1, 1, 16, 16)}
    schedule = execute_node("DCWScheduleVariance", form="edm", wavelet=wavelet, levels=2)

    def run(model, steps, strength=1.0):
        options = {"schedule": schedule, "strength": strength}
        if node_id == "DCWApply":
            return sample_latent(execute_node(node_id, model=model, **options), masked, steps=steps)
        if node_id == "DCWSampler":
            sampler = execute_node(
                node_id, sampler=comfy.samplers.sampler_object("euler"), **options
            )
            return sample_latent(model, masked, sampler, steps=steps)
        return run_ksampler(model, masked, node_id, steps=steps, **options)["samples"]

    assert_no_step_synchronises(run, lambda model, steps: run(model, steps, 0.0))


@pytest.mark.parametrize("name", ["euler", "dpmpp_2m", "uni_pc", "er_sde", "dpmpp_2m_sde_gpu"])
def test_repeated_run_does_not_synchronise_between_model_calls(latent, name):
    def count_reads(model):
        """The synchronisations by each model call, and by the end."""
        counts = []

        def count(apply_model, args):
            counts.append(device.read_count)
            return apply_model(args["input"], args["timestep"], **args["c"])

        with Device() as device:
            model = device.load_model(model)
            model.set_model_unet_function_wrapper(count)
            sample_latent(model, latent, name, steps=10)
        return torch.tensor([*counts, device.read_count])

    patched = execute_node("DCWApply", model=create_gaussian_model("FLOW"), model_kind="ordinary")
    sample_latent(patched, latent, name, steps=10)
    extra = count_reads(patched) - count_reads(create_gaussian_model("FLOW"))
    # The last read is for the size of the correction, which the status shows.
    assert extra.diff().tolist() == [0] * 9 + [1]
