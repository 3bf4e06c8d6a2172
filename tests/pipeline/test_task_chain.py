"""The tasks' functions in sequence on small phantoms, without Nextflow."""

import csv
import json
import shutil
from dataclasses import replace
from itertools import count

import nibabel as nib
import numpy as np
import phantom
import pytest

import regpipe
from regpipe import InputError
from regpipe.core.affine import build_affine
from regpipe.core.volume import Volume
from regpipe.data.options import Options
from regpipe.io.checkpoint import read_checkpoint
from regpipe.io.images.nifti import write_image
from regpipe.io.images.reader import read_image
from regpipe.pipeline.jobs import AlignJob, CollectJob, Job, SessionJob, decode_json
from regpipe.pipeline.tasks import preprocess
from regpipe.pipeline.tasks.align import align_and_regroup
from regpipe.pipeline.tasks.collect import collect_results
from regpipe.pipeline.tasks.growth import measure_subject_growth
from regpipe.pipeline.tasks.outputs import BatchOutput, CohortOutput
from regpipe.pipeline.tasks.register import register_batch
from regpipe.pipeline.tasks.report import write_cohort_report
from regpipe.pipeline.tasks.train import train_method
from regpipe.preprocessing.coregistration import contrasts
from regpipe.preprocessing.segmentation.segmenters import NnUNet
from regpipe.registration.baselines import greedy
from regpipe.registration.similarity import data_term
from regpipe.report.methods import describe_methods


def read_output(directory, name, output_type):
    return decode_json((directory / f"intermediate/{name}.json").read_bytes(), output_type)


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def align_subject(run_task, plan, job):
    """The `out` of each of a subject's PREPROCESS tasks, and last that of ALIGN."""
    sessions = (session for session in plan.sessions if session.label == job.label)
    outputs = [run_task(preprocess.normalize_session, session.jobs["preprocess"]) for session in sessions]
    return [*outputs, run_task(align_and_regroup, job, outputs)]


def register_subject(run_task, method, label, outputs):
    aligned = read_output(outputs[-1], f"subjects/{label}", AlignJob)
    fields = {name: getattr(aligned, name) for name in ("subject", "label", "groups", "session_count")}
    return run_task(register_batch, replace(method.job, **fields), outputs)


def test_a_baseline_that_crashes_on_one_group_continues_with_its_batch(tmp_path, run_task, run_planning, monkeypatch):
    phantom.save_scans(phantom.simulate_series(3), tmp_path)
    rows = [f"p,{n},{100 * n},t{n}_image.nii.gz,t{n}_brain.nii.gz" for n in range(3)]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,brain_mask", *rows]))
    plan, plan_output = run_planning({"input": f"{tmp_path}/scans.csv", "group_size": "2", "methods": "greedy"})
    outputs = align_subject(run_task, plan, plan.subjects[0].job)
    calls, run_tool = count(), greedy.run_tool

    def crash_once(name, command, directory, **options):
        return run_tool(name, command if next(calls) else ["sh", "-c", "echo lost; exit 3"], directory, **options)

    monkeypatch.setattr(greedy, "run_tool", crash_once)
    batch = register_subject(run_task, plan.methods[0], "p", outputs)
    assert sorted(path.parent.parent.name for path in batch.rglob("result.json")) == ["p+0+2", "p+1+2"]
    collected = run_task(collect_results, CollectJob(failures=[], versions={}), [plan_output, outputs[-1], batch])
    (failure,) = read_rows(collected / "results/failed.csv")
    assert (failure["group"], failure["reason"]) == ("p+0+1", "greedy: failed with status 3: lost")
    assert {(row["method"], row["variant"]) for row in read_rows(collected / "results/metrics.csv")} == {
        ("greedy", "quick")
    }
    provenance = read_output(collected, "cohort", CohortOutput).provenance
    assert "preset quick; on FLAIR in 2 groups)" in describe_methods(provenance)[0]


def test_quality_table_lists_each_session_with_its_checks_and_measurements(tmp_path, run_task, run_planning):
    scans = phantom.simulate_series(2)
    phantom.save_scans([*scans, scans[0]], tmp_path)
    rows = [f"p,{n},{100 * n},t{n}_image.nii.gz,t{n}_brain.nii.gz,t{n}_tumor.nii.gz" for n in range(3)]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,brain_mask,tumor_mask", *rows]))
    plan, plan_output = run_planning({"input": f"{tmp_path}/scans.csv", "group_size": "2", "methods": "affine"})
    outputs = align_subject(run_task, plan, plan.subjects[0].job)
    batch = register_subject(run_task, plan.methods[0], "p", outputs)
    collected = run_task(collect_results, CollectJob(failures=[], versions={}), [plan_output, outputs[-1], batch])

    first, _, copy = read_rows(collected / "results/quality.csv")
    # The template does not fit the phantom, so no output may claim its space.
    assert (first["status"], first["checks"]) == ("warning", "template")
    assert not list(outputs[-1].rglob("*MNI152*"))
    assert (copy["session"], copy["status"], copy["checks"]) == ("2", "excluded", "template;duplicate")
    assert "same voxel values as 0" in copy["reason"]
    assert float(first["brain_ml"]) == pytest.approx(4 / 3 * np.pi * phantom.RADII.prod() / 1000, rel=0.01)
    assert float(first["template_dice"]) < 0.8 < float(first["correlation"])
    (manifest_path,) = batch.rglob("result.json")
    assert json.loads(manifest_path.read_text())["space"] == "scans"


def test_an_unusable_secondary_contrast_is_dropped_with_an_issue_unless_requested(tmp_path, run_task, run_planning):
    phantom.save_scans(phantom.simulate_series(2), tmp_path)
    noise = np.random.default_rng(0).uniform(50, 150, phantom.SHAPE).astype("f4")
    nib.save(nib.Nifti1Image(noise, phantom.OBLIQUE_AFFINE), tmp_path / "noise.nii.gz")
    (tmp_path / "damaged.nii.gz").write_bytes(b"not an image")
    rows = [
        f"p,{n},{100 * n},t{n}_image.nii.gz,t{n}_brain.nii.gz,{t1}.nii.gz" for n, t1 in enumerate(["noise", "damaged"])
    ]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,brain_mask,t1", *rows]))
    options = {"input": f"{tmp_path}/scans.csv", "group_size": "2", "group_outputs": "full"}

    plan, _ = run_planning(options)
    batch = register_subject(run_task, plan.methods[0], "p", align_subject(run_task, plan, plan.subjects[0].job))
    (manifest_path,) = batch.rglob("result.json")
    manifest = json.loads(manifest_path.read_text())
    assert manifest["contrasts"] == ["flair"]
    issues = [issue for issue in manifest["issues"] if issue["check"] == "contrast"]
    assert [(issue["session"], issue["severity"]) for issue in issues] == [("0", "warning"), ("1", "warning")]
    assert "t1 is not used" in manifest_path.with_name("report.html").read_text()
    published = [path for path in tmp_path.glob("work/*/out/results/**/*") if path.is_file()]
    assert not [path for path in published if str(tmp_path).encode() in path.read_bytes()]

    plan, _ = run_planning(options | {"contrasts": "flair,t1"})
    excluded = run_task(preprocess.normalize_session, plan.sessions[0].jobs["preprocess"])
    assert not list(excluded.rglob("*.nii.gz"))
    assert json.loads(next(excluded.rglob("preprocess.json")).read_text())["issues"][0]["message"].startswith("flair: ")
    with pytest.raises(InputError, match=r"damaged\.nii\.gz"):
        run_task(preprocess.normalize_session, plan.sessions[1].jobs["preprocess"])


def test_a_pairwise_network_is_trained_across_surgeries_on_its_contrasts_and_then_used(
    tmp_path, run_task, run_planning
):
    for seed, subject in enumerate("abc"):
        (tmp_path / subject).mkdir()
        scans = [phantom.simulate_scan(5 * n, 7 + 5 * n, seed=2 * seed + n) for n in (0, 1)]
        phantom.save_scans(scans, tmp_path / subject)
    files = "{0}_image.nii.gz,{0}_image.nii.gz,{0}_brain.nii.gz,{0}_tumor.nii.gz"
    rows = [f"{subject},{n},{10 * n},{files.format(f'{subject}/t{n}')}" for subject in "abc" for n in (0, 1)]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,t2,brain_mask,tumor_mask", *rows]))
    (tmp_path / "surgeries.csv").write_text("subject,date\na,5\nb,5\nc,5\n")

    def make_plan(**options):
        tables = {"input": f"{tmp_path}/scans.csv", "surgeries": f"{tmp_path}/surgeries.csv", "across_surgery": "true"}
        return run_planning(tables | {"methods": "transmorph", "refine": "false"} | options)

    config = "--contrasts flair,t2 --size tiny --spacing 4 --epochs 1"
    plan, _ = make_plan(train="true", train_options=config, preserve_tumor_volume="true")
    splits = {subject.job.subject: subject.split for subject in plan.subjects}
    outputs = {subject.split: align_subject(run_task, plan, subject.job) for subject in plan.subjects}
    job = replace(plan.methods[0].training, splits=splits, run_directory=str(tmp_path / "runs"))
    trained = run_task(train_method, job, outputs["training"] + outputs["validation"])
    assert not list(trained.rglob("*.nii.gz"))
    weights = trained / "results/training/transmorph/weights.safetensors"
    architecture = read_checkpoint(weights).architecture
    assert (architecture.contrasts, architecture.preserves_tumor_volume) == (("flair", "t2"), True)

    with pytest.raises(InputError, match="was trained to preserve"):
        make_plan(weights=str(weights))
    plan, plan_output = make_plan(weights=str(weights), preserve_tumor_volume="true")
    assert all("t2" in session.jobs["preprocess"].files for session in plan.sessions)
    (test_subject,) = (subject for subject, split in splits.items() if split == "test")
    batch = register_subject(run_task, plan.methods[0], test_subject, outputs["test"])
    (provenance,) = read_output(batch, "batch", BatchOutput).finished.values()
    assert (provenance["contrasts"], provenance["preserve_tumor_volume"]) == (["flair", "t2"], True)
    assert {row["variant"] for row in read_rows(batch / "intermediate/metrics.csv")} == {"unrefined volume-preserving"}
    assert "stsr" in {row["metric"] for row in read_rows(batch / "intermediate/metrics.csv")}

    # A subject that selected the weights is registered, but is listed in place of being scored.
    (subject,) = (subject for subject, split in splits.items() if split == "validation")
    batch = register_subject(run_task, plan.methods[0], subject, outputs["validation"])
    issues = json.loads(next(batch.rglob("result.json")).read_text())["issues"]
    assert [issue["check"] for issue in issues].count("training_subject") == 1
    upstream = [plan_output, outputs["validation"][-1], batch]
    collected = run_task(collect_results, CollectJob(failures=[], versions={}), upstream)
    assert read_rows(collected / "results/metrics.csv") == []
    assert read_rows(collected / "results/training_subjects.csv") == [{"subject": subject, "method": "transmorph"}]
    page = (run_task(write_cohort_report, Job(), [collected]) / "results/report.html").read_text()
    assert "transmorph is not scored on 1 of the subjects" in page
    assert "Scores of transmorph exclude the 1 patient" in page


def test_a_contrast_that_was_coregistered_for_segmentation_is_not_coregistered_again(tmp_path, run_task, monkeypatch):
    phantom.save_scans(phantom.simulate_series(2), tmp_path)
    image, tumor = (read_image(tmp_path / f"t0_{kind}.nii.gz") for kind in ("image", "tumor"))
    write_image(tmp_path / "t2.nii.gz", Volume(image.data, image.grid.transform(build_affine(shift=[5, 0, -4]))))
    coregistered, coregister_contrasts = [], contrasts.coregister_contrasts

    def record_contrasts(session, required_contrasts):
        coregistered.extend(session.secondary_images.keys() - session.coregistered)
        return coregister_contrasts(session, required_contrasts)

    class MockSegmenter(NnUNet):
        contrasts = ("flair", "t2")

        def check_model(self):
            pass

        def segment(self, session, device):
            return replace(
                session, tumor_mask=tumor.with_data(tumor.data > 0), sources=session.sources | {"tumor": "mock"}
            )

    monkeypatch.setattr(contrasts, "coregister_contrasts", record_contrasts)
    monkeypatch.setattr(preprocess, "load_segmenter", lambda _, directory: MockSegmenter(directory))
    names = {"flair": "t0_image", "t2": "t2", "brain_mask": "t0_brain"}
    files = {column: str(tmp_path / f"{name}.nii.gz") for column, name in names.items()}
    job = SessionJob(subject="a", session="0", step="tumor", options=Options(space="icbm"), segmenter="mock")
    segmented = run_task(preprocess.segment_mask, replace(job, files=files | {"model": str(tmp_path)}))
    job = replace(job, step="preprocess", files=files | {"t1": files["flair"]})
    (saved,) = run_task(preprocess.normalize_session, job, [segmented]).rglob("*T2w.nii.gz")
    assert coregistered == ["t2", "t1"]
    assert np.allclose(read_image(saved).grid.affine, image.grid.affine, atol=0.5)


def test_cohort_without_flair_is_named_by_its_contrast(tmp_path, run_task, run_planning):
    phantom.save_scans(phantom.simulate_series(2), tmp_path)
    for number in range(2):  # as git-annex stores files, with no extension
        link = tmp_path / f"t{number}_image.nii.gz"
        link.symlink_to(link.replace(tmp_path / f"key{number}"))
    rows = [f"p,{n},{100.5 * n},t{n}_image.nii.gz,t{n}_brain.nii.gz" for n in range(2)]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,t1ce,brain_mask", *rows]))
    plan, plan_output = run_planning({"input": f"{tmp_path}/scans.csv", "group_size": "2", "tissue": "none"})
    outputs = align_subject(run_task, plan, plan.subjects[0].job)
    batch = register_subject(run_task, plan.methods[0], "p", outputs)
    names = {path.name for output in outputs for path in output.rglob("sub-p_ses-1_*desc-*.nii.gz")}
    assert {name.split("_")[2] + name.split("_")[-1] for name in names} == {"ce-gdT1w.nii.gz"}
    assert "FLAIR" not in next(batch.rglob("result.json")).read_text()
    collected = run_task(collect_results, CollectJob(failures=[], versions={}), [plan_output, outputs[-1], batch])
    paragraph, _ = describe_methods(read_output(collected, "cohort", CohortOutput).provenance)
    assert paragraph.startswith("Contrast-enhanced T1 scans were processed")
    assert "on contrast-enhanced T1 in 1 group" in paragraph
    assert "FLAIR" not in paragraph


def test_a_samplesheet_selects_the_structures_of_a_mask(tmp_path, run_task, run_planning):
    phantom.save_scans(scans := phantom.simulate_series(2), tmp_path)
    brain, tumor = (np.asarray(image.dataobj, "u1") for image in (scans[0].brain, scans[0].tumor))
    nib.save(nib.Nifti1Image(np.stack([brain, tumor], -1), scans[0].tumor.affine), tmp_path / "channels.nii")
    rows = ["p,0,0,t0_image.nii.gz,channels.nii::1,channels.nii::2", "p,1,100,t1_image.nii.gz,t1_brain.nii.gz,"]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,brain_mask,tumor_mask", *rows]))
    plan, _ = run_planning({"input": f"{tmp_path}/scans.csv", "group_size": "2"})
    (path,) = run_task(preprocess.normalize_session, plan.sessions[0].jobs["preprocess"]).rglob("*tumor_mask.nii.gz")
    np.testing.assert_array_equal(nib.load(path).dataobj, tumor)


def test_growth_supplies_a_compact_group_result_that_apply_and_load_accept(tmp_path, run_task, run_planning):
    phantom.save_scans(phantom.simulate_series(2), tmp_path)
    rows = [f"p,{n},{100 * n},t{n}_image.nii.gz,t{n}_brain.nii.gz,t{n}_tumor.nii.gz" for n in range(2)]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,brain_mask,tumor_mask", *rows]))
    plan, plan_output = run_planning({"input": f"{tmp_path}/scans.csv", "group_size": "2"})
    outputs = align_subject(run_task, plan, job := plan.subjects[0].job)
    assert plan.methods[0].reuses_growth
    assert job.groups[0].is_interval
    measured = run_task(
        measure_subject_growth, replace(plan.growth, subject="p", label="p", groups=job.groups), outputs
    )
    upstream = [plan_output, outputs[-1], measured, measured / "batch"]
    collected = run_task(collect_results, CollectJob(failures=[], versions={}), upstream)
    assert read_rows(collected / "results/failed.csv") == []
    assert {row["session"] for row in read_rows(collected / "results/metrics.csv")} == {"", "0", "1"}

    for output in (*outputs, measured, measured / "batch"):
        shutil.copytree(output / "results", tmp_path / "results", dirs_exist_ok=True)
    group, interval = (tmp_path / "results/sub-p" / name for name in ("groups/p+0+1/solver", "intervals/p+0+1"))
    fields = {f"scan{n}_{direction}_mean.nii.gz" for n in (1, 2) for direction in ("to", "from")}
    assert {path.name for path in group.iterdir()} == {"result.json", "metrics.csv", *fields}
    for name in fields:
        np.testing.assert_allclose(nib.load(group / name).dataobj, nib.load(interval / name).dataobj, atol=0.008)
        assert (group / name).stat().st_size < 0.6 * (interval / name).stat().st_size
    expected = nib.load(interval / "scan2_warped.nii.gz")
    applied = regpipe.apply(group, tmp_path / "t1_image.nii.gz", source=2, target="mean", labels=False)
    for actual in (applied, regpipe.load(group).get_image("warped", 2)):
        np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-4)
        assert abs(actual.get_fdata() - expected.get_fdata()).sum() < 0.002 * expected.get_fdata().sum()
    with pytest.raises(InputError, match="has no mean to fit the ICBM template to"):
        regpipe.apply(group, tmp_path / "t1_image.nii.gz", source=2, target="icbm", labels=False)


def test_groups_share_features_and_do_not_depend_on_their_batch(tmp_path, run_task, run_planning, monkeypatch):
    phantom.save_scans(phantom.simulate_series(3), tmp_path)
    files = "t{0}_image.nii.gz,t{0}_image.nii.gz,t{0}_brain.nii.gz"
    rows = [f"p,{n},{100 * n},{files.format(n)},{'' if n == 2 else f't{n}_tumor.nii.gz'}" for n in range(3)]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,t2,brain_mask,tumor_mask", *rows]))
    plan, _ = run_planning({"input": f"{tmp_path}/scans.csv", "group_size": "2"})
    outputs = align_subject(run_task, plan, job := plan.subjects[0].job)
    calls, compute_features = [], data_term.compute_features
    monkeypatch.setattr(data_term, "compute_features", lambda *args: calls.append(1) or compute_features(*args))

    def register_groups(groups):
        calls.clear()
        batch = run_task(register_batch, replace(plan.methods[0].job, subject="p", label="p", groups=groups), outputs)
        return {path.relative_to(batch): phantom.read_decompressed(path) for path in batch.rglob("*.nii.gz")}, len(
            calls
        )

    together, shared_count = register_groups(job.groups)
    alone, counts = zip(*(register_groups([group]) for group in job.groups), strict=True)
    assert together == alone[0] | alone[1] | alone[2]
    assert shared_count < 0.8 * sum(counts)
