import pytest

from devtools.comfyui import import_package_module
from devtools.server import Graph

workflow = import_package_module("nodes.runtime.workflow")


@pytest.mark.parametrize(
    ("switch", "strength", "loras"),
    [
        (True, 1.0, ["style.pt", "fast.safetensors"]),
        (["computed", 0], 0.5, ["style.pt", "fast.safetensors"]),
        (False, 1.0, ["style.pt"]),
        (True, 0, ["style.pt"]),
    ],
)
def test_only_enabled_upstream_files_are_found(switch, strength, loras):
    graph = Graph()
    base = graph.add("UNETLoader", unet_name="flux\\dev.safetensors")
    stack = {
        "lora_1": {"on": True, "lora": "private/style.pt"},
        "lora_2": {"on": False, "lora": "off.pt"},
    }
    styled = graph.add("Power Lora Loader", model=base, **stack)
    fast = graph.add(
        "LoraLoader", model=styled, lora_name="fast.safetensors", strength_model=strength
    )
    state = graph.add("PrimitiveBoolean", value=switch)
    model = graph.add("ComfySwitchNode", switch=state, on_true=fast, on_false=styled)
    other = graph.add("CheckpointLoaderSimple", ckpt_name="turbo.safetensors")
    earlier = graph.add("KSampler", model=other)
    guider = graph.add("BasicGuider", model=model)
    node_id, _ = graph.add("SamplerCustomAdvanced", guider=guider, latent_image=earlier)
    assert workflow.find_upstream_files(graph, node_id) == (["dev.safetensors"], loras)


@pytest.mark.parametrize("input_name", ["model_path", "model_name"])
def test_third_party_loaders_are_read(input_name):
    graph = Graph()
    model = graph.add("Loader", **{input_name: "svdq-int4-flux.1-schnell"})
    model = graph.add("LoraLoader", model=model, lora_name="off.safetensors", lora_strength=0.0)
    stack = {"lora_01": "a.pt", "strength_01": 0, "lora_02": "b.pt", "strength_02": 0.5}
    node_id, _ = graph.add("Lora Loader Stack", model=model, lora_03="None", **stack)
    files = workflow.find_upstream_files(graph, node_id)
    assert files == (["svdq-int4-flux.1-schnell"], ["b.pt"])


@pytest.mark.parametrize(("switch", "expected"), [(True, 4), (False, 20), (["computed", 0], None)])
def test_step_count_is_found_through_switches_and_split_sigmas(switch, expected):
    graph = Graph()
    fast, slow = (graph.add("PrimitiveInt", value=count) for count in (4, 20))
    steps = graph.add("ComfySwitchNode", switch=switch, on_true=fast, on_false=slow)
    sigmas = graph.add("SplitSigmas", sigmas=graph.add("BasicScheduler", steps=steps), step=2)
    earlier = graph.add("KSampler", steps=50)
    advanced, _ = graph.add("KSamplerAdvanced", steps=steps, latent_image=earlier)
    custom, _ = graph.add("SamplerCustomAdvanced", sigmas=sigmas, latent_image=earlier)
    assert workflow.find_upstream_step_count(graph, advanced) == expected
    assert workflow.find_upstream_step_count(graph, custom) == expected
