"""Rigid alignment of a subject's sessions to their mean."""

from collections.abc import Sequence

import numpy as np

from regpipe.core.threads import parallel_map
from regpipe.data.session import Session
from regpipe.preprocessing.rigid_alignment.downsampling import downsample_sessions
from regpipe.preprocessing.rigid_alignment.search import align_brain_masks, initialize_rigid, refine_rigid

_IDENTICAL_CORRELATION = 0.95


class RigidAligner:
    """The downsampled sessions, each registered to a reference that initializes the groupwise alignment.

    Attributes:
        reference_index: Chosen by content, so that the order of the sessions does not matter.
        has_anatomy: False if no session shows more than noise, an outline and a lesion, as in plain phantoms.
    """

    def __init__(self, sessions: Sequence[Session], initial_affines: Sequence[np.ndarray]) -> None:
        """`initial_affines` are 4x4 estimates of the maps from a common space to each session. They may scale."""

        def get_rank(index: int) -> tuple[float, float]:
            return sessions[index].normalized.brain_mask.nonzero_ml, float(sessions[index].image.data.sum())

        indices, self._initial_affines = range(len(sessions)), initial_affines
        self.scans, self.reference_index = downsample_sessions(sessions), max(indices, key=get_rank)
        self.has_anatomy = any(scan.has_anatomy for scan in self.scans)
        self._to_sessions = parallel_map(lambda index: self._search_pair(self.reference_index, index), indices)

    @property
    def reference_correlations(self) -> dict[int, float]:
        """Each other session's correlation with the reference, by index."""
        return {index: pair[1] for index, pair in enumerate(self._to_sessions) if index != self.reference_index}

    def register_pair(self, first: int, second: int) -> tuple[np.ndarray, float]:
        """The rigid 4x4 map from the RAS points of one session to another's, and the sessions' correlation."""
        return self._to_sessions[second] if first == self.reference_index else self._search_pair(first, second)

    def get_initial_affine(self, first: int, second: int) -> np.ndarray:
        """Like `register_pair`'s map, but composed of the two sessions' registrations to the reference."""
        return self._to_sessions[second][0] @ np.linalg.inv(self._to_sessions[first][0])

    def align_group(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Rigid 4x4 maps from a common space to each session, and each session's correlation with the others.

        Without anatomy, the brain masks are aligned, unless the images are identical.
        """
        textures, initial = [scan.texture for scan in self.scans], [affine for affine, _ in self._to_sessions]
        affines, correlations = refine_rigid(textures, initial, textures[self.reference_index].grid)
        if not self.has_anatomy and correlations.min() <= _IDENTICAL_CORRELATION:
            estimates = [self._estimate_affine(self.reference_index, index) for index in range(len(textures))]
            affines = align_brain_masks(self.scans, estimates, self.scans[self.reference_index])
        return affines, correlations

    def _search_pair(self, first: int, second: int) -> tuple[np.ndarray, float]:
        return initialize_rigid(self.scans[first], self.scans[second], self._estimate_affine(first, second))

    def _estimate_affine(self, first: int, second: int) -> np.ndarray:
        return self._initial_affines[second] @ np.linalg.inv(self._initial_affines[first])
