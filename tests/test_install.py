"""Installation: the wheel, the library's example, and a clone without its requirements."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

from devtools.cifar import create_empty_latent, load_cifar_model
from devtools.comfyui import ROOT, execute_node
from devtools.runs import sample_latent

PIP = (sys.executable, "-m", "pip")
# The dependencies and the build backend are those of the test environment.
OFFLINE = ("--no-index", "--no-build-isolation")


def run_command(*arguments, cwd, **environment):
    result = subprocess.run(
        arguments, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def read_documented_examples():
    page = (ROOT / "docs/library.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("git") / "dcw-sampling"
    shutil.copytree(ROOT, directory, ignore=shutil.ignore_patterns(".dev", ".git", "build"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run_command("git", *identity, *command, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_command(*PIP, "wheel", "--no-deps", *OFFLINE, repository, cwd=directory)
    (path,) = directory.glob("*.whl")
    return path


def test_wheel_contains_all_of_dcw_core_and_nothing_else(repository, wheel):
    contents = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert "dcw_core/__init__.py" in contents
    assert contents == set(run_command("git", "ls-files", "dcw_core", cwd=repository).split())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installation_runs_the_documented_example_outside_the_checkout(
    repository, wheel, source, tmp_path
):
    url = wheel.as_uri() if source == "wheel" else f"git+{repository.as_uri()}"
    requirement = f"dcw-sampling[diffusers] @ {url}"
    run_command(*PIP, "install", *OFFLINE, "--prefix", tmp_path, requirement, cwd=tmp_path)
    (package,) = tmp_path.rglob("dcw_core")
    example = read_documented_examples()[0]
    assert len(example.splitlines()) <= 5
    log_to_stdout = "import logging, sys\nlogging.basicConfig(level='INFO', stream=sys.stdout)"
    script = f"{log_to_stdout}\n{example}\nimport dcw_core\nprint(dcw_core.storage.__file__)"
    output = run_command(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=str(package.parent))
    assert "DCW: Correcting with the default schedule." in output
    assert output.splitlines()[-1] == str(package / "storage.py")


def run_documented_example(index, directory):
    (directory / "example.py").write_text(read_documented_examples()[index], encoding="utf-8")
    return runpy.run_path(directory / "example.py")


def test_documented_diffusers_loop_equals_the_node(tmp_path):
    example = run_documented_example(1, tmp_path)
    model = load_cifar_model()
    baseline, corrected = (
        sample_latent(variant, create_empty_latent(1), steps=10)
        for variant in (model, execute_node("DCWApply", model=model, model_kind="ordinary"))
    )
    assert (example["x"] - corrected).norm() < 0.01 * (baseline - corrected).norm()


WITHOUT_REQUIREMENTS = """
import sys
sys.modules.update(pywt=None, matplotlib=None)
import pytest, torch
from devtools.comfyui import execute_node, start_comfyui
start_comfyui()
from devtools.denoisers import create_gaussian_model
from devtools.runs import create_run_inputs, sample_latent

model, latent = create_gaussian_model(), {"samples": torch.zeros(1, 4, 8, 8)}
patched = execute_node("DCWApply", model=model, model_kind="ordinary")
assert sample_latent(patched, latent).std() > sample_latent(model, latent).std()
with pytest.raises(ModuleNotFoundError, match="needs PyWavelets"):
    execute_node("DCWScheduleVariance", wavelet="db4")
with pytest.raises(ModuleNotFoundError, match="needs matplotlib"):
    execute_node("DCWCalibrate", **create_run_inputs(model, latent))
"""


def test_package_loads_and_corrects_with_haar_without_its_requirements():
    run_command(sys.executable, "-c", WITHOUT_REQUIREMENTS, cwd=ROOT)


def test_loading_the_package_does_not_patch_comfyui():
    """The package's modules are imported under its own name, and it patches none of ComfyUI's."""
    import comfy.k_diffusion.sampling
    import comfy.samplers
    import nodes

    assert not nodes.__file__.startswith(str(ROOT / "nodes"))
    for owner in (
        comfy.samplers,
        comfy.samplers.KSAMPLER,
        comfy.samplers.CFGGuider,
        comfy.k_diffusion.sampling,
    ):
        files = [
            value.__code__.co_filename
            for value in vars(owner).values()
            if hasattr(value, "__code__")
        ]
        assert files
        assert not any(file.startswith(str(ROOT / "nodes")) for file in files)
