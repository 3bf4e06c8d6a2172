"""The external tools, on a small oblique phantom whose deformation is known in closed form."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from phantom import build_centered_affine, build_rigid_affine
from requirements import find_niftyreg_directory, install_tool

from regpipe.core.grid import build_header_grid
from regpipe.core.threads import limit_threads
from regpipe.data.methods import BASELINES, METHODS
from regpipe.data.options import Options
from regpipe.data.stack import ImageStack
from regpipe.errors import ToolError
from regpipe.registration.baselines import greedy
from regpipe.registration.baselines.elastix import Elastix
from regpipe.registration.method import load_method

SHAPE = (36, 42, 28)
GRID = build_header_grid(
    SHAPE, build_centered_affine(SHAPE, 2 * build_rigid_affine((15, -20, 25))[:3, :3], (30, -20, 10))
)
CENTER = GRID.get_corners().mean(axis=1, keepdims=True)
RADII = np.array(GRID.shape) / 2 - 2
TRANSLATION = np.array([[1.5], [-1.0], [0.75]])
BUMP_AMPLITUDE, BUMP_CENTER = np.array([[-1.0], [1.5], [2.0]]), CENTER + np.array([[-14], [0], [0]])
LESION_CENTERS = [CENTER + np.array([[0], [offset], [0]]) for offset in (-23, 23)]
LESION_TEXTURE_OFFSET = np.array([[3], [0], [0]])
_rng = np.random.default_rng(3)
_WAVE_VECTORS, _PHASES = _rng.normal(0, 0.3, (40, 3)), _rng.uniform(0, 2 * np.pi, (40, 1))


@pytest.fixture(autouse=True)
def tool_environment(tmp_path_factory, monkeypatch):
    """One thread, and a temporary directory that has spaces in its path and must end empty."""
    if find_niftyreg_directory():
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{find_niftyreg_directory()}")
    temporary_directory = tmp_path_factory.mktemp("with spaces")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    with limit_threads(1):
        yield
    assert not list(temporary_directory.iterdir())


def load_baseline(name, preset=None):
    install_tool(METHODS[name].tool)
    return load_method(Options(methods=(name,), preset=preset))


def apply_true_map(points):
    """From (3, n) points of the second image to those of the first: a translation and a Gaussian bump."""
    return points + TRANSLATION + BUMP_AMPLITUDE * np.exp(-((points - BUMP_CENTER) ** 2).sum(axis=0) / (2 * 12**2))


def build_pair(with_tumor_masks=True):
    """Each image has its own lesion, whose texture is offset by 3 mm and so misleads an unmasked metric."""
    grid_points, sessions = GRID.get_points().reshape(3, -1), []
    for points, lesion_center in zip((grid_points, apply_true_map(grid_points)), LESION_CENTERS, strict=True):
        brain_mask = np.linalg.norm((points - CENTER).T @ GRID.inverse[:3, :3].T / RADII, axis=1) < 1
        lesion_mask = np.linalg.norm(points - lesion_center, axis=0) < 10
        waves = np.cos(_WAVE_VECTORS @ (points + lesion_mask * LESION_TEXTURE_OFFSET) + _PHASES)
        image = (waves.sum(axis=0) / np.sqrt(20) * brain_mask).astype(np.float32)
        sessions.append([array.reshape(GRID.shape) for array in (image, brain_mask, lesion_mask & with_tumor_masks)])
    return ImageStack(GRID, *map(np.stack, zip(*sessions, strict=True)))


@cache
def run_quick_preset(name, with_tumor_masks):
    return load_baseline(name).run(build_pair(with_tumor_masks))


def sample_sphere(center, radius_mm):
    directions = np.random.default_rng(0).normal(size=(3, 200))
    return center + radius_mm * directions / np.linalg.norm(directions, axis=0)


def compute_residuals(deformations, points):
    first, second = deformations
    return first.forward(second.inverse(points)) - apply_true_map(points)


def compute_mean_error(deformations, points):
    return np.linalg.norm(compute_residuals(deformations, points), axis=0).mean()


@pytest.mark.parametrize("name", BASELINES)
def test_translation_and_bump_are_recovered(name):
    first, second = deformations = run_quick_preset(name, True)
    on_bump = sample_sphere(BUMP_CENTER - TRANSLATION, 4)
    off_bump = sample_sphere(CENTER + np.array([[16], [0], [0]]), 4)
    assert abs(compute_residuals(deformations, off_bump).mean(axis=1)).max() < 0.3
    assert compute_mean_error(deformations, on_bump) < 0.25 * np.linalg.norm(BUMP_AMPLITUDE)
    assert abs(first.forward.vectors + second.forward.vectors).mean() < 0.01
    assert np.linalg.norm(second.inverse(second.forward(on_bump)) - on_bump, axis=0).max() < 0.05


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize("session_index", [0, 1])
def test_each_tumor_mask_excludes_its_lesion(name, session_index):
    points = sample_sphere(LESION_CENTERS[session_index] - TRANSLATION, 3)
    masked, unmasked = (compute_mean_error(run_quick_preset(name, masks), points) for masks in (True, False))
    assert masked < 0.6 * unmasked


def reduce_iterations(preset):
    """A slow preset with all its options, but few optimizer steps and at most two template iterations."""
    if isinstance(preset, Elastix):
        overrides = {"MaximumNumberOfIterations": "30", "NumberOfSamplesForExactGradient": "5000"}
        return replace(preset, overrides=preset.overrides | overrides)
    options = preset.options.replace("100x100x70x20", "0x0x8x1").replace("60x25x4", "0x8x3")
    return replace(preset, options=options, iteration_count=min(preset.iteration_count, 2))


@pytest.mark.parametrize(
    ("name", "preset"), [(name, preset) for name in BASELINES for preset in METHODS[name].presets if preset != "quick"]
)
def test_slow_presets_halve_the_error(name, preset):
    deformations = reduce_iterations(load_baseline(name, preset).run)(build_pair())
    points = sample_sphere(BUMP_CENTER - TRANSLATION, 4)
    initial_error = np.linalg.norm(apply_true_map(points) - points, axis=0).mean()
    assert compute_mean_error(deformations, points) < 0.5 * initial_error


def test_greedy_is_deterministic():
    repeated = load_baseline("greedy").run(build_pair())
    assert np.array_equal(repeated[0].forward.vectors, run_quick_preset("greedy", True)[0].forward.vectors)


def test_greedy_is_killed_at_its_timeout(monkeypatch):
    monkeypatch.setattr(greedy, "_TIMEOUT_S", 0.01)
    monkeypatch.setattr(greedy, "_TIMEOUT_S_PER_VOXEL", 0)
    with pytest.raises(ToolError, match="greedy: did not finish"):
        load_baseline("greedy").run(build_pair())


def test_provenance_names_the_tool_and_torch_is_not_imported():
    for name in BASELINES:
        install_tool(METHODS[name].tool)
    code = f"""
import sys
from regpipe.data.options import Options
from regpipe.registration.method import load_method
for name in {BASELINES}:
    provenance = load_method(Options(methods=(name,), device="cuda")).provenance
    print(provenance["device"], provenance["preset"], provenance["tool"])
assert "torch" not in sys.modules
"""
    rows = [line.split() for line in subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()]
    assert [row[:3] for row in rows] == [["cpu", "quick", tool] for tool in ("ANTs", "NiftyReg", "Elastix", "greedy")]
    assert all(row[3][0].isdigit() for row in rows)
