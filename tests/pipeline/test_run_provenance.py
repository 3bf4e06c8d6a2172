"""The methods paragraph follows the outcome of each session, group and training task."""

import re
from dataclasses import replace

import pytest

from regpipe.data.quality import QualityIssue
from regpipe.pipeline.jobs import AlignJob, TaskFailure, decode_json, encode_json
from regpipe.pipeline.tasks.outputs import BatchOutput
from regpipe.pipeline.tasks.provenance import build_run_provenance
from regpipe.report.methods import describe_methods
from regpipe.report.provenance import RunProvenance


@pytest.fixture
def plan_factory(tmp_path, run_planning):
    """Plans a run on 8 subjects with 3 sessions each."""
    rows = [f"{subject},{n},{100 * n},{subject}{n}.nii,{subject}{n}_t1.nii" for subject in "abcdefgh" for n in range(3)]
    for name in re.findall(r"\w+\.nii", "\n".join(rows)):
        (tmp_path / name).write_text(name)
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,t1", *rows]))
    return lambda **options: run_planning({"input": f"{tmp_path}/scans.csv", "group_size": "2"} | options)[0]


def describe_run(plan, issues=None, batches=(), failures=()):
    """`issues` are by subject."""
    subjects = []
    for job in (subject.job for subject in plan.subjects):
        history = job.history.add_issues((issues or {}).get(job.subject, ()))
        state = AlignJob.from_subject(history, job.rules, job.options)
        subjects.append(replace(state, sources={record.session: {} for record in state.build_grouping().records}))
    provenance = build_run_provenance(plan, subjects, batches, [], failures)
    return re.sub(r" \[\d+\]", "", describe_methods(decode_json(encode_json(provenance), RunProvenance))[0])


def test_steps_are_counted_by_session_and_contrasts_by_group(plan_factory):
    issues = {
        "a": [QualityIssue("bias_correction", "", session="0"), QualityIssue("template", "", session="0")],
        "b": [QualityIssue("template", "", session="1"), QualityIssue("contrast", "", session="1")],
        "c": [QualityIssue("template", "", session="2"), QualityIssue("consistency", "", "error", "2")],
        "d": [QualityIssue("preprocessing", "", "error", "0")],
    }
    both, flair = {"contrasts": ["flair", "t1"]}, {"contrasts": ["flair"]}
    batches = [BatchOutput("solver", {"a+0+1": both, "a+0+2": both}), BatchOutput("solver", {"b+0+1": flair})]
    paragraph = describe_run(plan_factory(), issues, batches)
    for phrase in (
        "N4 in 21 of 22 visits",
        "template was fitted in 20 of 22 visits",
        "in 1 visit, one or more were unusable",
        "Visits were screened",
        "quality checks excluded 1 visit. 1 visit could not be processed.",
        "(on FLAIR and T1 in 2 groups; on FLAIR in 1 group)",
    ):
        assert phrase in paragraph
    assert not re.search("train|test", paragraph)


def test_the_split_the_finished_trainings_and_disabled_screening_are_described(plan_factory):
    options = {"train": "true", "train_options": "--epochs 7 --seed 3", "screening": "false"}
    plan = plan_factory(methods="unet,unet-2stage,groupnet", **options)
    paragraph = describe_run(plan, failures=[TaskFailure(step="TRAIN", status=1, error="", method="unet-2stage")])
    assert "5 for training, 1 for validation and 2 for testing" in paragraph
    assert "unet was trained from scratch for up to 7 epochs (seed 3)" in paragraph
    assert "groupnet was fine-tuned from existing weights" in paragraph
    assert "unet-2stage" not in paragraph
    assert "Screening was disabled" in paragraph
