"""The nodes that need a reference solution, under guiders that accept only the run's own sigmas."""

import re

import comfy.samplers
import pytest
import torch

from devtools.comfyui import get_node_outputs, import_package_module
from devtools.denoisers import create_conditioning
from devtools.runs import create_run_inputs

Runner = import_package_module("nodes.runtime.runner").Runner
SCALES = [6.0, 5.0, 1.0, 3.0, 2.0, 4.0]


class LookupGuider(comfy.samplers.CFGGuider):
    """As Inspire's: it holds a scale for each of the sigmas that it was built with."""

    def configure(self, sigmas):
        self.scales = dict(zip(sigmas.tolist(), SCALES, strict=False))

    def predict_noise(self, x, timestep, model_options=None, seed=None):
        self.cfg = self.scales[float(timestep[0])]
        return super().predict_noise(x, timestep, model_options, seed)


class IndexGuider(comfy.samplers.CFGGuider):
    """As KJNodes': `cfg` is a list, with a scale for each step of `sample_sigmas`."""

    def configure(self, _):
        self.cfg = SCALES

    def predict_noise(self, x, timestep, model_options=None, seed=None):
        starts = model_options["transformer_options"]["sample_sigmas"][:-1].tolist()
        scale = dict(zip(starts, self.cfg, strict=True))[float(timestep[0])]
        conds = self.conds["negative"], self.conds["positive"]
        return comfy.samplers.sampling_function(
            self.inner_model, x, timestep, *conds, scale, model_options, seed
        )


class DirectGuider(comfy.samplers.CFGGuider):
    """It bypasses ComfyUI's batching, and accepts any σ."""

    def configure(self, _):
        pass

    def predict_noise(self, x, timestep, model_options=None, seed=None):
        return super().predict_noise(x, timestep, self.model_options, seed)


def create_inputs(guider_class, model, latent):
    inputs, guider = create_run_inputs(model, latent), guider_class(model)
    guider.set_conds(create_conditioning(1), create_conditioning(0))
    guider.configure(inputs["sigmas"])
    return inputs | {"guider": guider}


@torch.inference_mode()
def sample_reference(inputs):
    return Runner.from_inputs(*inputs.values(), seed=0).sample_reference(30)


@pytest.mark.parametrize("guider_class", [LookupGuider, IndexGuider])
def test_each_substep_uses_its_sigma_and_the_cfg_scale_of_its_step(model, latent, guider_class):
    inputs = create_inputs(guider_class, model, latent)

    def apply_step_scale(args):
        scale = SCALES[int((inputs["sigmas"] >= args["sigma"][0]).sum()) - 1]
        return args["uncond"] + scale * (args["cond"] - args["uncond"])

    patched = model.clone()
    patched.set_model_sampler_cfg_function(apply_step_scale, disable_cfg1_optimization=True)
    expected = sample_reference(create_run_inputs(patched, latent))
    torch.testing.assert_close(sample_reference(inputs), expected, atol=1e-3, rtol=0)


def test_guider_that_bypasses_the_wrapper_gets_the_real_sigma(model, latent):
    actual = sample_reference(create_inputs(DirectGuider, model, latent))
    assert torch.equal(actual, sample_reference(create_run_inputs(model, latent)))


@pytest.mark.parametrize("guider_class", [LookupGuider, IndexGuider])
@pytest.mark.parametrize("node_id", ["DCWCalibrate", "DCWBiasProbe"])
def test_nodes_measure_against_the_reference(model, latent, drawn_charts, guider_class, node_id):
    inputs = create_inputs(guider_class, model, latent)
    outputs = get_node_outputs(node_id, model_kind="ordinary", **inputs)
    report = next(output for output in outputs if isinstance(output, str))
    assert re.search(r"\d+% (closer|further)|fit: \S+ dB", report)
