"""`preprocess_sessions`: which stages run, and which failures become quality issues."""

from dataclasses import replace
from functools import cache

import numpy as np
import phantom
import pytest
from preprocessing.head_phantom import build_head, compute_dice
from preprocessing.phantom_sessions import read_phantom
from preprocessing.segmentation.fakes import write_nnunet_model
from preprocessing.segmentation.tiny_models import simulate_session

from regpipe.core.affine import build_affine
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.data.options import Options
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError
from regpipe.preprocessing.session import preprocess_sessions


@cache
def build_session():
    return read_phantom(phantom.simulate_scan(), name="sub-01", label="ses-1")


def preprocess_session(session, **options):
    return preprocess_sessions([session], Options(**options))[0]


def list_issues(session):
    return [(issue.check, issue.severity, issue.session) for issue in session.issues]


def test_raw_session_gets_every_output_and_a_second_run_skips_every_stage(tmp_path):
    truth = simulate_session()
    t1 = truth.secondary_images["t1"]
    moved_t1 = Volume(t1.data, t1.grid.transform(build_affine(shift=(6, -4, 5))))
    raw = Session("sub-01", truth.image, tumor_mask=truth.tumor_mask, secondary_images={"t1": moved_t1})
    session = preprocess_session(raw, tissue="builtin")
    assert not session.issues
    assert session.sources == {"brain": "built-in", "labels": "built-in on T1"}
    assert session.tissue_names == {1: "GM", 2: "WM", 3: "CSF"}
    assert compute_dice(session.brain_mask.data, truth.brain_mask.data) > 0.95
    assert abs(session.secondary_images["t1"].grid.get_corners() - t1.grid.get_corners()).max() < 1
    labels = resample_volume(session.tissue_labels, truth.image.grid).data
    for label, simulator_label in ((1, 2), (2, 3)):
        assert compute_dice(labels == label, (truth.tissue_labels.data == simulator_label) & (labels > 0)) > 0.97

    # The fake model would fail if it were run.
    options = {"space": "icbm", "tissue": "builtin", "tumor_model": write_nnunet_model(tmp_path)}
    repeated = preprocess_session(session, **options)
    for name in ("brain_mask", "corrected_image", "template_affine", "tissue_labels", "secondary_images"):
        assert getattr(repeated, name) is getattr(session, name)


@pytest.mark.parametrize(
    ("space", "shift_mm", "is_normalized"), [("auto", 0, False), ("auto", 5, True), ("icbm", 0, True)]
)
def test_only_a_prepared_series_in_auto_space_skips_normalization(space, shift_mm, is_normalized, monkeypatch):
    monkeypatch.setattr(
        "regpipe.preprocessing.normalization.normalize_session",
        lambda session: replace(session, template_affine=np.eye(4)),
    )
    second = read_phantom(phantom.simulate_scan(affine=build_affine(shift=shift_mm) @ phantom.OBLIQUE_AFFINE))
    sessions = preprocess_sessions([build_session(), second], Options(space=space))
    assert [session.template_affine is not None for session in sessions] == [is_normalized] * 2


def test_only_the_requested_stages_run():
    session = replace(build_session(), tissue_labels=None, secondary_images={"t2": build_session().image})
    (result,) = preprocess_sessions([session], Options(space="icbm", tissue="builtin"), ["coregistration"])
    assert (result.coregistered, result.template_affine, result.tissue_labels) == ({"t2"}, None, None)


def test_secondary_contrast_that_fails_coregistration_is_dropped_unless_required():
    image = build_session().image
    nearly_empty = image.with_data(np.float32(build_session().tumor_mask.data))
    session = replace(build_session(), secondary_images={"t1": nearly_empty, "t2": image})
    result = preprocess_session(session, contrasts=("flair", "t2"))
    assert result.secondary_images.keys() == result.coregistered == {"t2"}
    assert list_issues(result) == [("contrast", "warning", "ses-1")]
    assert result.issues[0].message.startswith("t1 is not used: t1 has ")
    with pytest.raises(ImplausibleError, match=r"sub-01: t1 has \d ml of tissue"):
        preprocess_session(session, contrasts=("t1",))


def test_segmenter_without_its_contrasts_gives_an_issue(tmp_path):
    model = write_nnunet_model(tmp_path, ["T1Gd", "FLAIR"])
    result = preprocess_session(replace(build_session(), tumor_mask=None), tumor_model=model)
    assert result.tumor_mask is None
    assert list_issues(result) == [("segmentation", "warning", "ses-1")]
    assert "needs t1ce" in result.issues[0].message


def test_failed_tissue_segmentation_gives_an_issue():
    constant = build_session().image.with_data(np.float32(build_session().brain_mask.data))
    result = preprocess_session(replace(build_session(), image=constant, tissue_labels=None), tissue="builtin")
    assert result.tissue_labels is None
    assert list_issues(result) == [("tissue", "warning", "ses-1")]
    assert result.issues[0].message == "has no tissue labels: the brain has a constant intensity"


@pytest.mark.parametrize(("depth_mm", "is_truncated"), [(-5, False), (12, True)])
def test_tumor_that_extends_past_the_field_of_view_gives_an_issue(depth_mm, is_truncated):
    head = build_head()
    tumor = head.build_ball((30, 0, 20), 20)
    last_slice = np.flatnonzero(tumor.data.any(axis=(1, 2)))[-1] - round(depth_mm / tumor.grid.spacing[0])
    box = np.s_[0 : last_slice + 1, 0:116, 0:104]
    session = Session("sub-01", head.image.crop(box), head.brain_mask.crop(box), tumor.crop(box), label="ses-1")
    assert list_issues(preprocess_session(session)) == [("coverage", "warning", "ses-1")] * is_truncated
