"""Which changes make DCW Auto Calibrate calibrate again, on a tiny SD 1.5."""

import comfy.hooks
import comfy.sd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from devtools.comfyui import execute_node, import_package_module, load_builtin_nodes
from devtools.runs import create_run_inputs
from devtools.tiny_models import ARCHITECTURES, create_prompts, create_tiny_model
from support.architectures import pack_streams, require_architecture

auto_calibration = import_package_module("nodes.calibration.auto_calibration")
fingerprint = import_package_module("nodes.calibration.fingerprint")
LORA_KEY = "lora_unet_input_blocks_0_0"


@pytest.fixture
def is_calibrated(monkeypatch):
    """Samples with a new node, and returns whether it calibrated. The fit is stubbed."""
    load_builtin_nodes("cfg", "freelunch", "model_downscale", "pag", "apg")
    runners = []
    result = auto_calibration.DEFAULT, "", ""
    monkeypatch.setattr(auto_calibration, "calibrate", lambda r: runners.append(r) or result)

    def sample(model, size=(8, 8), attempt=1, seed=0, guider=None, **options):
        runners.clear()
        patched = execute_node(
            "DCWAutoCalibrate", model=model, attempt=attempt, model_kind="ordinary"
        )
        options = {"cfg": 4.0, "prompts": create_prompts(), **options}
        latent, sigmas = {"samples": torch.zeros(1, 4, *size)}, torch.tensor([9.0, 3.0, 1, 0])
        inputs = create_run_inputs(patched, latent, **{"sigmas": sigmas, **options})
        inputs["guider"] = guider(patched) if guider else inputs["guider"]
        execute_node(
            "SamplerCustomAdvanced", noise=execute_node("RandomNoise", noise_seed=seed), **inputs
        )
        return bool(runners)

    return sample


def load_model():
    """With normalisation gains of 1, so that it responds to its prompt as a trained model does."""
    model = create_tiny_model("SD15")
    for name, weight in model.model.diffusion_model.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            weight.data.fill_(1.0)
    return model


def create_lora(seed=0):
    up, down = torch.randn(2, 36, generator=torch.Generator().manual_seed(seed))
    return {
        f"{LORA_KEY}.lora_up.weight": 0.3 * up[:32].view(32, 1, 1, 1),
        f"{LORA_KEY}.lora_down.weight": down.view(1, 4, 3, 3),
    }


def apply_lora(model, strength=1.0, seed=0):
    return comfy.sd.load_lora_for_models(model, None, create_lora(seed), strength, 0.0)[0]


def attach_hook_lora(seed):
    hooks = comfy.hooks.create_hook_lora(create_lora(seed), 1.0, 0.0)
    return [comfy.hooks.set_hooks_for_conditioning(prompt, hooks) for prompt in create_prompts()]


def override_cfg(model, cfg, max_sigma):
    """As newer ComfyUI's CFGOverride: another scale at and below `max_sigma`."""

    def wrapper(executor, x, sigma, *args):
        guider, original = executor.class_obj, executor.class_obj.cfg
        guider.cfg = cfg if sigma[0] <= max_sigma else original
        denoised = executor(x, sigma, *args)
        guider.cfg = original
        return denoised

    patched = model.clone()
    patched.add_wrapper("predict_noise", wrapper)
    return patched


def create_patch(node_id, **inputs):
    return lambda model: {"model": execute_node(node_id, model=model, **inputs)}


def create_dual_guider(cfg_conds):
    positive, negative = create_prompts()
    conds = {"cond1": positive, "cond2": negative, "negative": negative, "cfg_cond2_negative": 9.0}
    return lambda model: execute_node("DualCFGGuider", model=model, cfg_conds=cfg_conds, **conds)


CHANGES = {
    "LoRA": (lambda m: {}, lambda m: {"model": apply_lora(m)}),
    "LoRA strength": (lambda m: {"model": apply_lora(m)}, lambda m: {"model": apply_lora(m, 0.5)}),
    "LoRA matrices": (
        lambda m: {"model": apply_lora(m)},
        lambda m: {"model": apply_lora(m, seed=1)},
    ),
    "hook LoRA": (
        lambda m: {"prompts": attach_hook_lora(0)},
        lambda m: {"prompts": attach_hook_lora(1)},
    ),
    "CFG": (lambda m: {}, lambda m: {"cfg": 7.0}),
    "a guider's scale": (
        lambda m: {"guider": create_dual_guider(2.0)},
        lambda m: {"guider": create_dual_guider(8.0)},
    ),
    "CFGOverride's range": (
        lambda m: {"model": override_cfg(m, 1.0, 3.0)},
        lambda m: {"model": override_cfg(m, 1.0, 1.0)},
    ),
    "CFGZeroStar for PAG": (
        create_patch("CFGZeroStar"),
        create_patch("PerturbedAttentionGuidance", scale=30.0),
    ),
    "FreeU for Deep Shrink": (
        create_patch("FreeU_V2"),
        create_patch("PatchModelAddDownscale", block_number=1),
    ),
    "a patch's values": (
        create_patch("PatchModelAddDownscale", block_number=1, end_percent=0.1),
        create_patch("PatchModelAddDownscale", block_number=1, end_percent=1.0),
    ),
    "a stateful patch": (lambda m: {}, create_patch("APG", momentum=-0.75, eta=0.0)),
    "eps for v": (
        create_patch("ModelSamplingDiscrete", sampling="eps"),
        create_patch("ModelSamplingDiscrete", sampling="v_prediction"),
    ),
    "resolution": (lambda m: {"size": (32, 2)}, lambda m: {"size": (40, 2)}),
    "sampler": (lambda m: {}, lambda m: {"sampler": "euler_ancestral"}),
    "sampler option": (
        lambda m: {"sampler": execute_node("SamplerEulerAncestral", eta=1.0)},
        lambda m: {"sampler": execute_node("SamplerEulerAncestral", eta=0.5)},
    ),
    "sigmas": (lambda m: {}, lambda m: {"sigmas": torch.tensor([9.0, 3.0, 1.001, 0])}),
    "attempt": (lambda m: {}, lambda m: {"attempt": 2}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_calibrates_once(is_calibrated, change):
    def sample_both():
        """On a model that is loaded anew, as after a restart."""
        model = load_model()
        return [is_calibrated(**{"model": model, **create(model)}) for create in CHANGES[change]]

    assert sample_both() == [True, True]
    assert sample_both() == [False, False]


def test_new_prompt_or_seed_does_not_calibrate(is_calibrated):
    model, (positive, negative) = load_model(), create_prompts()
    longer = [[embedding.repeat(1, 3, 1), extras] for embedding, extras in negative]
    scheduled = execute_node(
        "ConditioningSetTimestepRange", conditioning=negative, start=0.5, end=1.0
    )
    assert is_calibrated(model)
    assert not is_calibrated(model, seed=5, prompts=(longer, positive))
    assert not is_calibrated(model, prompts=(positive + scheduled, negative))


def test_new_guider_on_the_same_node_output_is_measured_again(auto_directory, monkeypatch):
    monkeypatch.setattr(auto_calibration, "calibrate", lambda _: (auto_calibration.DEFAULT, "", ""))
    patched = execute_node("DCWAutoCalibrate", model=load_model(), model_kind="ordinary")
    latent = {"samples": torch.zeros(1, 4, 8, 8)}
    runs = [
        create_run_inputs(patched, latent, steps=3, prompts=attach_hook_lora(n)) for n in (0, 1)
    ]
    runs += [runs[0] | {"guider": create_dual_guider(scale)(patched)} for scale in (2.0, 8.0)]
    for inputs in runs:
        execute_node("SamplerCustomAdvanced", noise=execute_node("RandomNoise"), **inputs)
    assert len(list(auto_directory.iterdir())) == 4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_runs_on_the_test_input(auto_directory, monkeypatch, name):
    require_architecture(name)
    monkeypatch.setattr(auto_calibration, "calibrate", lambda _: (auto_calibration.DEFAULT, "", ""))
    streams = [torch.zeros(shape) for shape in ARCHITECTURES[name].latent_shapes]
    patched = execute_node("DCWAutoCalibrate", model=create_tiny_model(name), model_kind="ordinary")
    inputs = create_run_inputs(
        patched, pack_streams(streams), steps=3, cfg=2.0, prompts=create_prompts()
    )
    execute_node("SamplerCustomAdvanced", noise=execute_node("RandomNoise"), **inputs)
    assert len(list(auto_directory.iterdir())) == 1


@given(seed=st.integers(0, 1000), step=st.integers(0, 9))
def test_fingerprint_tolerates_rounding_and_detects_a_change_in_one_step(seed, step):
    values = torch.randn(10, 64, generator=torch.Generator().manual_seed(seed))
    changed = values.clone()
    changed[step] *= 1.05
    assert fingerprint.is_same_fingerprint(values, values.bfloat16().float())
    assert not fingerprint.is_same_fingerprint(values, changed)
    assert not fingerprint.is_same_fingerprint(values, values[1:])
