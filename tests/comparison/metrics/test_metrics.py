from dataclasses import replace

import numpy as np
import phantom
import pytest
from skimage.metrics import structural_similarity

import regpipe
from regpipe.comparison.metrics.group import compute_group_metrics
from regpipe.comparison.metrics.similarity import SSIM_RANGE, compute_mean_dice, compute_mean_ssim
from regpipe.core.affine import build_affine
from regpipe.core.displacement import Deformation, DisplacementField


def compute_metrics_by_name(result):
    return {"/".join(str(part) for part in row[:3] if part): row.value for row in compute_group_metrics(result)}


def test_dice_is_the_mean_over_pairs_and_undefined_without_voxels():
    a, b, empty = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0]], bool)
    assert compute_mean_dice([a, a, b]) == pytest.approx((1 + 0.4 + 0.4) / 3)
    assert compute_mean_dice([a, empty]) == 0
    assert compute_mean_dice([empty, empty]) is None


def test_ssim_agrees_with_scikit_image():
    rng = np.random.default_rng(0)
    images = (rng.normal(size=(12, 17, 14)) + 0.5 * rng.normal(size=(3, 12, 17, 14))).astype("f4")
    centers = np.pad(rng.random((6, 11, 8)) < 0.5, 3)
    ssim_maps = [structural_similarity(image, images.mean(0), data_range=SSIM_RANGE, full=True)[1] for image in images]
    assert compute_mean_ssim(list(images), centers) == pytest.approx(
        np.mean(ssim_maps, axis=0)[centers].mean(), abs=1e-5
    )


def replace_deformations(result, *transforms):
    """`result` with known forward transforms, each of which has the identity in place of its inverse."""
    control_grid = result.mean.grid.with_spacing(2).enclose_points(result.mean.grid.get_corners(), 9)
    identity = DisplacementField.from_function(lambda points: points, control_grid)
    deformations = [
        Deformation(DisplacementField.from_function(transform, control_grid), identity) for transform in transforms
    ]
    return replace(result, scans=[replace(s, deformation=d) for s, d in zip(result.scans, deformations, strict=True)])


@pytest.fixture(scope="module")
def identical_pair():
    return regpipe.register(
        **phantom.build_inputs([phantom.simulate_scan(tumor_mm=0)] * 2), method="affine", screening=False
    )


def test_known_translations_are_measured_in_the_subjects_space(identical_pair):
    scaled = replace(identical_pair, scans=[replace(scan, affine=build_affine(0.9)) for scan in identical_pair.scans])
    metrics = compute_metrics_by_name(
        replace_deformations(scaled, lambda p: p + np.sqrt(3), lambda p: p - np.sqrt(3) / 3)
    )
    assert metrics["centrality_mm"] == pytest.approx(0.9, abs=1e-3)
    assert metrics["centrality_mm2"] == pytest.approx(0.81, abs=1e-3)
    assert metrics["inverse_consistency_mm"] == pytest.approx(0.9 * (3 + 1) / 2, abs=1e-3)
    assert metrics["brain_ml/1"] == pytest.approx(4 / 3 * np.pi * phantom.RADII.prod() / 1000, rel=0.01)
    assert metrics["dice/tumor"] is None


def test_sinusoidal_fields_give_the_expected_jacobian_sd_and_folding(identical_pair):
    def make_wave(slope):
        return lambda p: p + np.stack([0 * p[0], slope / 0.3 * np.sin(0.3 * p[1]), 0 * p[0]])

    smooth, folded = (
        compute_metrics_by_name(replace_deformations(identical_pair, make_wave(slope), make_wave(-slope)))
        for slope in (0.2, 2)
    )
    assert smooth["jacobian_sd"] == pytest.approx(0.2 / np.sqrt(2), rel=0.15)
    assert smooth["folding_percent"] == 0
    assert folded["folding_percent"] == pytest.approx(100 / 3, rel=0.15)


def test_registration_improves_labels_similarity_and_landmarks(tmp_path):
    scans = phantom.simulate_series()
    tables = [tmp_path / f"{index}.csv" for index in range(3)]
    for scan, table in zip(scans, tables, strict=True):
        rows = [f"{n},{-x},{-y},{z}" for n, (x, y, z) in enumerate(scan.landmarks.T)]
        table.write_text("\n".join(["Landmark,X,Y,Z", *rows[:: -1 if scan is scans[1] else 1]]))
    arguments = phantom.build_inputs(scans) | {"labels": [scan.labels for scan in scans], "landmarks": tables}
    results = [regpipe.register(**arguments, method=method) for method in ("affine", "solver")]
    before, after = map(compute_metrics_by_name, results)
    for name in ("dice/1", "dice/2", "dice/tumor", "ssim"):
        assert after[name] > before[name] + 0.02
    assert after["landmark_error_before_mm"] == pytest.approx(
        phantom.compute_landmark_error(results[0], scans), abs=1e-3
    )
    assert after["landmark_error_mm"] == pytest.approx(phantom.compute_landmark_error(results[1], scans), abs=1e-3)


def test_labels_from_another_source_are_not_compared():
    scans = [phantom.simulate_scan(seed=seed) for seed in range(3)]
    result = regpipe.register(**phantom.build_inputs(scans), labels=[scan.labels for scan in scans], method="affine")
    session = result.scans[0].session
    other = replace(
        session,
        tissue_labels=session.tissue_labels.with_data(session.tissue_labels.data + 1),
        sources={"labels": "Atropos on T1"},
    )
    metrics = compute_metrics_by_name(
        replace(result, scans=[replace(result.scans[0], session=other), *result.scans[1:]])
    )
    assert metrics["dice/1"] == pytest.approx(1, abs=0.01)
    assert "dice/3" not in metrics


@pytest.mark.parametrize(("first_scale", "last_scale"), [(1, 1), (1, 1.2), (1.2, 1), (0.9, 1.1)])
def test_stsr_is_the_square_of_the_tumors_volume_ratio(first_scale, last_scale):
    """Each scan's transform scales a ball around the tumor, and leaves the brain's surface where it is."""

    def build_scaling_field(radii_before, radii_after):
        def transform(points):
            offsets = np.moveaxis(points, 0, -1) - phantom.TUMOR_CENTER
            radius = np.linalg.norm(offsets, axis=-1, keepdims=True)
            moved = offsets * np.interp(radius, radii_before, radii_after) / radius
            return np.moveaxis(phantom.TUMOR_CENTER + moved, -1, 0)

        return DisplacementField.from_function(transform, control_grid)

    result = regpipe.register(
        **phantom.build_inputs([phantom.simulate_scan(tumor_mm=11)] * 2), method="affine", screening=False
    )
    control_grid, mean = result.mean.grid, [0, 14, 22, 999]
    scan_radii = [[0, 14 * scale, 22, 999] for scale in (first_scale, last_scale)]
    deformations = [
        Deformation(build_scaling_field(mean, radii), build_scaling_field(radii, mean)) for radii in scan_radii
    ]
    scans = [
        replace(scan, deformation=deformation) for scan, deformation in zip(result.scans, deformations, strict=True)
    ]
    volume_ratio = (last_scale / first_scale) ** 3
    assert compute_metrics_by_name(replace(result, scans=scans))["stsr"] == pytest.approx(
        max(volume_ratio, 1 / volume_ratio) ** 2, rel=0.07
    )


def test_stsr_is_undefined_without_a_tumor(identical_pair):
    assert compute_metrics_by_name(identical_pair)["stsr"] is None


def test_metrics_on_a_lattice_match_those_of_every_voxel(identical_pair, monkeypatch):
    deformed = replace_deformations(
        identical_pair, lambda p: p + np.sin(p[::-1] / 9), lambda p: p + 0.5 * np.cos(p / 7)
    )
    dense = compute_metrics_by_name(deformed)
    monkeypatch.setattr("regpipe.comparison.metrics.group._MIN_SAMPLE_COUNT", 1000)
    sampled = compute_metrics_by_name(deformed)
    assert sampled["ssim"] != dense["ssim"]
    for name in ("ssim", "centrality_mm", "jacobian_sd", "inverse_consistency_mm"):
        assert sampled[name] == pytest.approx(dense[name], rel=0.02)
