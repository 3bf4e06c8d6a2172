import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from regpipe.core.affine import apply_affine
from regpipe.simulation.subject import SimulatedSubject
from regpipe.simulation.tumor import Tumor


def simulate_session_pair(seed):
    subject = SimulatedSubject(np.random.default_rng(seed), last_day=365)
    return subject.simulate_session(0), subject.simulate_session(365)


@pytest.fixture(scope="module")
def sessions():
    return simulate_session_pair(1)


def get_landmarks(session):
    return np.transpose(list(session.landmarks.values()))


def sample_volume(volume, points):
    return map_coordinates(volume.data.astype(float), apply_affine(volume.grid.inverse, points), order=1)


def test_expansion_adds_the_given_volume_and_is_invertible():
    rng = np.random.default_rng(0)
    tumor = Tumor.draw_random(rng)
    directions = rng.standard_normal((3, 200))
    sphere = tumor.center + 20 * directions / np.linalg.norm(directions, axis=0)
    displaced = tumor.displace_points(sphere, 20)
    gained_ml = 4 / 3 * np.pi * (np.mean(np.linalg.norm(displaced - tumor.center, axis=0) ** 3) - 20**3) / 1000
    assert 13 < gained_ml < 20  # part of the smoothed source lies outside the sphere
    assert abs(tumor.displace_points(displaced, -20) - sphere).max() < 0.01


def test_the_tumor_grows_and_is_bright(sessions):
    first, last = sessions
    assert last.tumor_mask.nonzero_ml > first.tumor_mask.nonzero_ml + 10
    for session in sessions:
        means = [session.image.data[session.tissue_labels.data == label].mean() for label in (1, 3, 2)]
        assert np.all(np.diff([*means, session.image.data[session.tumor_mask.data].mean()]) > 0)


def test_landmarks_lie_in_normal_tissue_and_move_nonlinearly(sessions):
    for session in sessions:
        assert sample_volume(session.brain_mask, get_landmarks(session)).min() == pytest.approx(1)
        assert sample_volume(session.tumor_mask, get_landmarks(session)).max() < 0.5
    before, after = (np.vstack([get_landmarks(session), np.ones(40)]).T for session in sessions)
    residuals = after - before @ np.linalg.lstsq(before, after)[0]
    assert np.linalg.norm(residuals, axis=1).mean() > 0.5


def test_the_images_agree_best_at_the_landmarks(sessions):
    patch = np.mgrid[-4:5, -4:5, -4:5].reshape(3, 1, -1)
    is_normal = (
        sample_volume(sessions[1].tumor_mask, get_landmarks(sessions[1])[..., None] + 1.5 * patch).max(axis=1) == 0
    )

    def sample_patches(session, shift):
        values = sample_volume(
            session.image, get_landmarks(session)[:, is_normal, None] + patch + np.reshape(shift, (3, 1, 1))
        )
        return (values - values.mean(axis=1, keepdims=True)).ravel()

    shifts = [np.zeros(3), *np.eye(3), *-np.eye(3)]
    correlations = [
        np.corrcoef(sample_patches(sessions[0], np.zeros(3)), sample_patches(sessions[1], s))[0, 1] for s in shifts
    ]
    assert np.argmax(correlations) == 0
    assert correlations[0] > 0.7


def test_the_seed_determines_the_data(sessions):
    repeated = simulate_session_pair(1)[1]
    assert np.array_equal(repeated.image.data, sessions[1].image.data)
    assert np.array_equal(get_landmarks(repeated), get_landmarks(sessions[1]))
