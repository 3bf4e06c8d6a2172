"""A cohort's study/ directory, through the tasks' functions."""

import re
import shutil
from dataclasses import replace
from urllib.parse import unquote

import nibabel as nib
import numpy as np
import pandas as pd
import phantom
import pytest
from nibabel.processing import resample_from_to
from scipy import ndimage
from test_task_chain import align_subject

import regpipe
from regpipe.core.volume import Volume
from regpipe.io.icbm import get_cropped_grid
from regpipe.io.images.nifti import write_image
from regpipe.pipeline.jobs import CollectJob, Job
from regpipe.pipeline.tasks.collect import collect_results
from regpipe.pipeline.tasks.growth import measure_subject_growth
from regpipe.pipeline.tasks.report import write_cohort_report
from regpipe.preprocessing import normalization

HEADER = "subject,session,date,flair,brain_mask,tumor_mask,label_scheme,dose,prescribed_dose"


@pytest.fixture
def options(tmp_path):
    """Two sessions whose label 4 is enhancing tumor, a dose for the first, and an atlas of the two hemispheres."""
    scans = phantom.simulate_series(2)
    phantom.save_scans(scans, tmp_path)
    for index, scan in enumerate(scans):
        tumor = scan.tumor.get_fdata() > 0
        labels = np.uint8(2 * tumor + 2 * ndimage.binary_erosion(tumor))
        nib.save(nib.Nifti1Image(labels, scan.tumor.affine), tmp_path / f"t{index}_tumor.nii.gz")
    nib.save(nib.Nifti1Image(40 * scans[0].brain.get_fdata(), scans[0].brain.affine), tmp_path / "dose.nii.gz")
    grid = get_cropped_grid().with_spacing(4)
    write_image(tmp_path / "atlas.nii.gz", Volume(np.where(grid.get_points()[0] > 0, 2, 1).astype(np.int16), grid))
    rows = [
        f"007,{n},{200 * n},t{n}_image.nii.gz,t{n}_brain.nii.gz,t{n}_tumor.nii.gz,{cells}"
        for n, cells in enumerate(["brats2021,dose.nii.gz,40", ",,"])
    ]
    (tmp_path / "scans.csv").write_text("\n".join([HEADER, *rows]))
    return {"input": f"{tmp_path}/scans.csv", "group_size": "2", "atlas": f"{tmp_path}/atlas.nii.gz"}


def test_cohort_has_tidy_tables_and_maps(options, run_task, run_planning, monkeypatch):
    monkeypatch.setattr(normalization, "MIN_TEMPLATE_DICE", 0)  # the phantom is no brain
    plan, plan_output = run_planning(options | {"label_scheme": "2=edema,4=enhancing", "prescribed_dose": "60"})
    outputs = align_subject(run_task, plan, plan.subjects[0].job)
    measured = run_task(measure_subject_growth, replace(plan.growth, subject="007", label="007"), outputs)
    collected = run_task(collect_results, CollectJob(failures=[], versions={}), [plan_output, outputs[-1], measured])

    directory = collected / "results/study"
    tables = {path.stem: pd.read_csv(path, dtype={"subject": str}) for path in directory.glob("*.csv")}
    assert tables.keys() == {"growth_consecutive", "volumes", "response", "lesions", "regions", "recurrence"}
    assert all(set(table.subject) == {"007"} for table in tables.values())
    assert tables["volumes"].label_scheme.unique().tolist() == ["brats2021", "2=edema,4=enhancing"]
    assert set(tables["recurrence"].recurrence_class) == {"central"}
    (growth,) = pd.read_csv(collected / "results/growth.csv").itertuples()
    regions = tables["regions"].query("scan == 2 and compartment == 'whole_tumor'")
    assert regions.volume_ml.sum() == pytest.approx(growth.tumor_ml, abs=0.001)
    assert regions.set_index("region").infiltration_ml[2] == pytest.approx(growth.infiltration_ml, rel=0.01)

    page = (run_task(write_cohort_report, Job(), [collected]) / "results/report.html").read_text()
    for link in ("./sub-007/report.html", "./study/recurrence.csv", "trajectories.svg", "infiltration_frequency.svg"):
        assert f'="{link}"' in page
    page = (measured / "results/sub-007/report.html").read_text()
    links = [measured / "results/sub-007" / unquote(link) for link in re.findall(r'href="([^"]+csv)"', page)]
    assert {link.resolve(strict=True).stem for link in links} >= {"growth", "regions", "recurrence", "metrics"}

    for output in outputs:
        shutil.copytree(output / "results", measured / "results", dirs_exist_ok=True)
    loaded = regpipe.load(*measured.glob("results/sub-007/intervals/*"))
    assert loaded.get_table("recurrence").new_ml.tolist() == pytest.approx(tables["recurrence"].new_ml, rel=0.01)
    frequency = nib.load(directory / "infiltration_frequency.nii.gz")
    assert set(np.unique(frequency.dataobj)) == {0, 1}
    for name, key in {"infiltration_frequency": "infiltration", "mean_log_jacobian": "log_jacobian"}.items():
        actual = nib.load(directory / f"{name}.nii.gz")
        expected = resample_from_to(loaded.get_image(key, 2), actual, order=0).get_fdata().clip(0)
        assert abs(actual.get_fdata().clip(0) - expected).sum() < 0.1 * expected.sum()


def test_invalid_atlas_is_rejected(options, run_planning, tmp_path):
    with pytest.raises(regpipe.InputError, match=r"t0_image.nii.gz: has values from .* not region labels"):
        run_planning(options | {"atlas": f"{tmp_path}/t0_image.nii.gz"})
