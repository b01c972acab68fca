"""The options that the quality benchmarks share, and the ComfyUI process that they configure."""

import argparse
import logging
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from devtools import comfyui

from .cache import DiskCache, hash_bytes

BUILTIN_NODE_FILES = ("cfg", "easycache", "hooks", "pag", "tcfg")


@dataclass(frozen=True)
class Environment:
    """`package_hash` covers the source and the controller weights of the package under test."""

    cache: DiskCache
    comfyui_version: str
    package_hash: str
    model_directory: Path | None = None


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--package", type=Path, default=comfyui.ROOT, help="another checkout to measure")
    add("--weights", type=Path, help="controller weights to use instead of the package's")
    add("--cache", type=Path, default=comfyui.DEV_DIRECTORY / "quality", help="the cache directory")
    add("--seed", type=int, default=9000, help="the first noise seed")
    return parser


def add_run_options(parser: argparse.ArgumentParser, mixture_runs: int, latent_runs: int) -> None:
    """Add the options of a benchmark that draws random runs, with these default run counts."""
    add = parser.add_argument
    add("--models", type=Path, help="the latent models' directory; without it, mixtures only")
    add("--mixture-runs", type=int, default=mixture_runs)
    add("--latent-runs", type=int, default=latent_runs)


def start_environment(
    parser: argparse.ArgumentParser, options: argparse.Namespace, model_directory: Path | None
) -> Environment:
    """Start ComfyUI with the package and weights in `options`. Invalid paths are usage errors."""
    if not (options.package / "dcw_core").is_dir():
        parser.error(f"--package: {options.package} is not a checkout of this package")
    if options.weights and not options.weights.is_file():
        parser.error(f"--weights: {options.weights} is not a file")
    if model_directory and not any(model_directory.glob("*.safetensors")):
        parser.error(f"--models: {model_directory} has no .safetensors file")

    comfyui.load_package(options.package.resolve())
    comfyui.load_builtin_nodes(*BUILTIN_NODE_FILES)
    logging.getLogger().setLevel(logging.WARNING)
    paths = sorted(
        path
        for pattern in ("dcw_core/**/*.py", "dcw_core/**/*.safetensors", "nodes/**/*.py")
        for path in options.package.glob(pattern)
    )
    if options.weights:
        if not (options.package / "dcw_core/controller").is_dir():
            parser.error(f"--weights: {options.package} has no controller")
        network = comfyui.import_package_module("dcw_core.controller.network")
        network.WEIGHTS_PATH = options.weights.resolve()  # type: ignore[attr-defined]
        paths.append(options.weights)
    return Environment(
        DiskCache(options.cache),
        import_module("comfyui_version").__version__,
        hash_bytes(path.read_bytes() for path in paths),
        model_directory,
    )


def has_accelerate_node() -> bool:
    """Release 0.2.0 has none. Prints a notice in that case."""
    is_present = "DCWAccelerate" in import_module("nodes").NODE_CLASS_MAPPINGS
    if not is_present:
        print("\nSkipped: DCW Accelerate, since the package under test does not have that node.")
    return is_present
