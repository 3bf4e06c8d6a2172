import logging
from dataclasses import replace
from functools import cache

import numpy as np
import phantom
import pytest
from preprocessing.phantom_sessions import read_phantom

from regpipe.core.affine import build_affine
from regpipe.core.displacement import DisplacementField
from regpipe.core.resampling import warp_volume
from regpipe.core.volume import Volume
from regpipe.data.options import Options
from regpipe.errors import ImplausibleError
from regpipe.io.session import read_session
from regpipe.pipeline.subject import prepare_series
from regpipe.preprocessing.alignment import align_sessions
from regpipe.preprocessing.rigid_alignment import search


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    """These heads are hardly rotated, and a search that fails takes seconds."""
    monkeypatch.setattr(search, "_SEARCH_ANGLES", [0])


@cache
def build_session(index):
    scan = phantom.simulate_scan(
        2 * index, 7 + index, phantom.build_rigid_affine((index, 0, -index), (0, index, 0)), seed=index
    )
    return read_phantom(scan, name=f"session {index}")


def build_scaled_session(scale):
    session = build_session(3)
    grid = session.image.grid.transform(build_affine(scale))
    volumes = {name: Volume(getattr(session, name).data, grid) for name in ("image", "brain_mask", "tumor_mask")}
    return replace(session, name="outlier", label="ses-3", **volumes)


def build_session_from_values(values):
    """It has the largest brain, so it is the reference of the alignment."""
    session = build_scaled_session(1.01)
    return replace(session, image=session.image.with_data((values * session.brain_mask.data).astype("f4")))


OUTLIERS = {
    "noise": lambda: build_session_from_values(np.random.default_rng(0).uniform(1, 9, phantom.SHAPE[::-1])),
    "another contrast": lambda: build_session_from_values(300 - build_session(3).image.data),
    "too small": lambda: build_scaled_session(0.5),
    "too large": lambda: build_scaled_session(2),
}


def run_checks(sessions, **options):
    """Return each session's (check, severity) pairs by index, and the alignment."""
    sessions, alignment = align_sessions(sessions, Options(**options))
    issues = [[(issue.check, issue.severity) for issue in session.issues] for session in sessions]
    return {index: pairs for index, pairs in enumerate(issues) if pairs}, alignment


@pytest.mark.parametrize(("outlier", "index"), list(zip(OUTLIERS, (0, 1, 2, 0), strict=True)))
def test_outlier_among_three_sessions_is_rejected_and_does_not_affect_the_alignment(outlier, index):
    sessions = [build_session(0), build_session(1)]
    _, expected = run_checks(sessions)
    sessions.insert(index, OUTLIERS[outlier]())
    issues, alignment = run_checks(sessions)
    assert issues == {index: [("brain_volume" if outlier.startswith("too") else "consistency", "error")]}
    np.testing.assert_array_equal(alignment.affines, expected.affines)
    assert alignment.grid.matches(expected.grid)


def test_screening_does_not_change_the_alignment_of_consistent_sessions():
    sessions = list(map(build_session, range(3)))
    issues, alignment = run_checks(sessions)
    assert not issues
    np.testing.assert_array_equal(alignment.affines, run_checks(sessions, screening=False)[1].affines)


def test_both_sessions_of_an_inconsistent_pair_are_rejected():
    expected = {index: [("consistency", "error")] for index in (0, 1)}
    assert run_checks([build_session(0), OUTLIERS["noise"]()]) == (expected, None)


def test_session_that_cannot_be_aligned_is_rejected_even_without_screening():
    issues, alignment = run_checks([build_session(0), OUTLIERS["noise"](), build_session(1)], screening=False)
    assert issues == {1: [("consistency", "warning"), ("alignment", "error")]}
    assert len(alignment.affines) == 2


def test_there_is_no_alignment_if_one_session_remains():
    assert run_checks([OUTLIERS["too small"](), build_session(0)]) == ({0: [("brain_volume", "error")]}, None)
    with pytest.raises(ImplausibleError, match=r"outlier: has 5\d ml of brain"):
        prepare_series([build_session(0), OUTLIERS["too small"]()], Options())


def test_session_with_an_earlier_error_is_skipped():
    sessions = [build_session(0), build_session(1).add_issue("input", "unreadable", "error"), build_session(2)]
    issues, alignment = run_checks(sessions)
    assert issues == {1: [("input", "error")]}
    np.testing.assert_array_equal(alignment.affines, run_checks(sessions[::2])[1].affines)


def test_issues_are_returned_with_logging_disabled_and_inputs_are_unchanged():
    inputs = [build_session(0), build_session(1), OUTLIERS["too large"]()]
    logging.disable()
    try:
        sessions, _ = align_sessions(inputs, Options())
    finally:
        logging.disable(logging.NOTSET)
    (issue,) = sessions[2].issues
    assert str(issue).startswith(f"ses-3: has {inputs[2].brain_mask.nonzero_ml:.0f} ml of brain")
    assert not inputs[2].issues


def read_glioma(shared, case, contrast="flair"):
    session = read_session({"flair": shared / "data" / "glioma" / case / f"{contrast}.nii.gz"})
    return replace(session, brain_mask=session.image.with_data(session.image.data > 0))


@pytest.fixture(scope="module")
def real_pair(shared_directory):
    """A real scan, and a copy that is deformed by up to 4 mm along each axis."""
    session = read_glioma(shared_directory, "01476")
    grid = session.image.grid
    field = DisplacementField.from_function(lambda p: p + 4 * np.sin(p[[1, 2, 0]] / 25), grid.with_spacing(4))
    image, brain_mask = (warp_volume(volume, field, grid) for volume in (session.image, session.brain_mask))
    return session, replace(session, image=image, brain_mask=brain_mask)


@pytest.mark.parametrize("source", [("01485",), ("01476", "t1")], ids=["subject", "contrast"])
def test_another_subject_or_contrast_is_distinguished_from_a_deformed_brain(
    shared_directory, real_pair, source, caplog
):
    (original, deformed), outlier = real_pair, read_glioma(shared_directory, *source)
    assert run_checks([original, outlier, deformed])[0] == {1: [("consistency", "error")]}
    issues, alignment = run_checks([original, outlier], screening=False)
    assert [issues[index][0] for index in (0, 1)] == [("consistency", "warning")] * 2
    assert len(alignment.affines) == 2
    assert not [record for record in caplog.records if record.levelname != "INFO"]
