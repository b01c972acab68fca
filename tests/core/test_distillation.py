from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcw_core import Conditions
from dcw_core.distillation import RunEvidence, estimate_step_count, get_distillation_skip_reason


def is_skipped(steps, cfg, model="base", lora="style", embedded=False, kind="auto", classes=()):
    evidence = RunEvidence(
        step_count=steps,
        guidance=cfg,
        has_embedded_guidance=embedded,
        model_names=[f"{model}.safetensors"],
        lora_names=[f"{lora}.safetensors"],
        class_names=classes,
    )
    return get_distillation_skip_reason(evidence, kind) is not None


@pytest.mark.parametrize(
    "run",
    [
        {"steps": 12, "cfg": 1},
        {"steps": 15, "cfg": 2},
        {"steps": 8, "cfg": 1, "model": "flux1-dev", "embedded": True},
        {"steps": 16, "cfg": 1, "lora": "FLUX.1-Turbo-Alpha", "embedded": True},
        {"steps": 16, "cfg": 1, "model": "flux3-image-klein-int8-convrot"},
        {"steps": 16, "cfg": 1, "model": "hidream_i1_fast_fp8"},
        {"steps": 20, "cfg": 4, "model": "hunyuan3d-dit-v2-mv-turbo_fp16"},
        {"steps": 8, "cfg": 3.5, "lora": "Wan2.2-Lightning_high"},
        {"steps": 20, "cfg": 1, "classes": ["FluxSchnell"]},
    ],
    ids=str,
)
def test_distilled_and_ambiguous_runs_are_skipped(run):
    assert is_skipped(**run)


@pytest.mark.parametrize(
    "run",
    [
        {"steps": 16, "cfg": 1},
        {"steps": 8, "cfg": 2.5, "model": "qwen_image_edit_fp8_e4m3fn"},
        {"steps": 10, "cfg": 1, "model": "flux1-dev", "embedded": True},
        {"steps": 20, "cfg": 1, "lora": "flash_photography_flux", "embedded": True},
        {"steps": 8, "cfg": 5, "lora": "pixel_art_style_z_image_turbo"},
        {"steps": 8, "cfg": 7, "lora": "lightning_bolt_magic"},
        {"steps": 8, "cfg": 7, "model": "Hyper_Realistic_Skin_XL"},
        {"steps": 20, "cfg": 5, "model": "ovis_image_bf16", "classes": ["FluxSchnell"]},
    ],
    ids=str,
)
def test_ordinary_runs_are_accepted(run):
    assert not is_skipped(**run)


DISTILLED_NAMES = """z_image_turbo_bf16 juggernautXL_v9Lightning flux1-schnell-fp8 Hyper-SDXL
ltx-2-19b-distilled lcm-lora-sdv1-5 dmd2_sdxl wan2.2_lightx2v fasth3_8step_pruned Qwen-4steps-V1
Wan14BT2VFusionX Wan14BT2VFusioniX wan2.2-rapid-aio QwenEditRapid_v53 zitV9 flux-2-klein-4b
nano_distilled run_distilled Wan21_CausVid_14B
ming_image_0.1_design dreamshaper_8LCM""".split()  # noqa: SIM905
ORDINARY_NAMES = """z_image_bf16 hyperrealism_v3 flux-dev-de-distill FluxDedistilled style-2000steps
hunyuanvideo1.5_cfg_distilled ace_step_v1_3.5b acestep_v1.5_xl_sft step1x-edit style_v2_step_3000
flux-2-klein-base-4b flux-2-klein-9b-base breakfast_style gaming_image_style transit_map
model-UnDistilled un_distilled_v2 flux-non-distilled wan_nodistill flux_not_distilled
old_distillery turbo/sd_xl_base lcm\\sd_xl_base""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", DISTILLED_NAMES)
def test_distilled_checkpoint_name_takes_precedence_over_guidance(name):
    assert is_skipped(30, 7, model=name)


@pytest.mark.parametrize("name", ORDINARY_NAMES)
def test_non_distilled_name_does_not_cause_a_skip(name):
    assert not is_skipped(20, 1, model=name, lora=name)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({"steps": 4, "lora": "Qwen-Image-Lightning-4steps-V1.0"}, True),
        ({"steps": 20, "lora": "lightx2v_I2V_14B_480p"}, True),
        ({"steps": 8, "lora": "Flux2TurboComfyv2", "embedded": True}, True),
        ({"steps": 20, "lora": "turbo_engine_style"}, False),
        ({"steps": 8, "lora": "flash_photography_flux"}, False),
        ({"steps": 4, "model": "z_image_turbo"}, False),
    ],
    ids=str,
)
def test_only_a_distillation_lora_overrides_ordinary(run, expected):
    assert is_skipped(cfg=1, kind="ordinary", **run) == expected


names = st.lists(st.sampled_from([*DISTILLED_NAMES, *ORDINARY_NAMES, "flash"]), max_size=1)
runs = st.builds(
    RunEvidence,
    step_count=st.integers(1, 30),
    guidance=st.floats(0, 8),
    has_embedded_guidance=st.booleans(),
    model_names=names,
    lora_names=names,
)


@given(runs)
def test_fewer_steps_or_less_guidance_never_enable_the_correction(run):
    weaker = replace(run, step_count=run.step_count // 2, guidance=run.guidance / 2)
    assert (get_distillation_skip_reason(weaker) is None) <= (
        get_distillation_skip_reason(run) is None
    )


@given(runs)
def test_skip_reason_suggests_ordinary_only_if_that_overrides_the_skip(run):
    is_advised = "set model_kind to ordinary" in (get_distillation_skip_reason(run) or "")
    is_effective = bool(get_distillation_skip_reason(run)) and not get_distillation_skip_reason(
        run, "ordinary"
    )
    assert is_advised == is_effective


def test_unknown_model_kind_is_rejected():
    with pytest.raises(ValueError, match="model_kind must be one of"):
        get_distillation_skip_reason(RunEvidence(step_count=20), "turbo")


def create_flow_conditions(shift):
    def percent_to_sigma(percent):
        return shift * (1 - percent) / (1 + (shift - 1) * (1 - percent))

    return Conditions(sigma_max=1, flow=True, percent_to_sigma=percent_to_sigma)


@given(steps=st.integers(4, 24), fraction=st.floats(0.4, 0.6), shift=st.floats(1, 8))
def test_estimate_step_count_returns_the_total_for_each_stage(steps, fraction, shift):
    conditions, split = create_flow_conditions(shift), round(steps * fraction)
    sigmas = [conditions.get_sigma_at_percent(index / steps) for index in range(steps + 1)]
    assert estimate_step_count(sigmas[: split + 1], conditions) == steps
    assert estimate_step_count(sigmas[split:], replace(conditions, resumes=True)) == steps
    assert estimate_step_count(sigmas[split:], conditions) == steps - split


def test_estimate_step_count_is_capped_for_dense_manual_sigmas():
    sigmas = [1.0, 0.99375, 0.9875, 0.98125, 0.975]
    assert estimate_step_count(sigmas, create_flow_conditions(1)) == 12
