"""A simulated subject, whose session can be generated for any day."""

import numpy as np

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.displacement import DisplacementField
from regpipe.core.resampling import warp_volume
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.io import icbm
from regpipe.simulation import head
from regpipe.simulation.scanner import Scanner, acquire_image
from regpipe.simulation.tumor import CORE_RADIUS_MM, Tumor

_FIRST_FRONT_MM = 13
_LANDMARK_COUNT = 40
_CONTROL_SPACING_MM = 3


class SimulatedSubject:
    """A head whose tumor grows steadily from day 0. Its landmarks lie in tissue that is still normal on `last_day`."""

    def __init__(self, rng: np.random.Generator, last_day: int, surgery_day: int | None = None) -> None:
        self._rng, self._surgery_day = rng, surgery_day
        self._scaling = build_affine(rng.uniform(0.88, 0.98, 3))  # the template is larger than most heads
        self._texture = 1 + 0.04 * head.draw_texture(rng, icbm.load_brain_mask().grid, 4)
        self._tumor = Tumor.draw_random(rng)
        self._ml_per_day = rng.uniform(18, 28) / 365
        self._front_mm_per_day = rng.uniform(2, 5) / 365
        self._landmarks = self._draw_landmarks(self._get_front_mm(last_day))

    def simulate_session(self, day: int) -> Session:
        """A FLAIR with true masks and landmarks. Outside the tumor, the tissue labels are 1 CSF, 2 GM and 3 WM."""
        scanner = Scanner.draw_random(self._rng)
        to_scanner = scanner.pose @ self._scaling
        added_ml = self._ml_per_day * (day - self._get_growth_start(day))

        control_grid = scanner.grid.with_spacing(_CONTROL_SPACING_MM)
        points = control_grid.get_points()
        origins = self._tumor.displace_points(apply_affine(np.linalg.inv(to_scanner), points).reshape(3, -1), -added_ml)
        to_template = DisplacementField(origins.reshape(points.shape) - points, control_grid)

        def warp_array(data: np.ndarray) -> Volume:
            return warp_volume(icbm.load_brain_mask().with_data(data), to_template, scanner.grid)

        brain = warp_array(icbm.load_brain_mask().data)
        tumor = warp_array(self._tumor.arrival_mm < self._get_front_mm(day))
        gray, white = warp_array(icbm.load_gray_matter().data).data, warp_array(icbm.load_white_matter().data).data
        labels = (1 + np.argmax([1 - gray - white, gray, white], axis=0)) * (brain.data & ~tumor.data)
        landmarks = apply_affine(to_scanner, self._tumor.displace_points(self._landmarks, added_ml))
        ideal = warp_volume(self._render_flair(day), to_template, scanner.fine_grid)
        return Session(
            name=f"simulated day {day}",
            image=acquire_image(ideal, scanner.grid, self._rng),
            brain_mask=brain,
            tumor_mask=tumor,
            tissue_labels=brain.with_data(labels.astype(np.uint8)),
            landmarks={str(number): point for number, point in enumerate(landmarks.T, start=1)},
        )

    def _is_resected(self, day: int) -> bool:
        return self._surgery_day is not None and day >= self._surgery_day

    def _get_growth_start(self, day: int) -> int:
        """Surgery removes the volume that the tumor had gained."""
        return self._surgery_day if self._surgery_day and self._is_resected(day) else 0

    def _get_front_mm(self, day: int) -> float:
        return _FIRST_FRONT_MM + self._front_mm_per_day * day

    def _render_flair(self, day: int) -> Volume:
        contrast = head.FlairContrast.draw_random(self._rng)
        healthy = head.render_flair(contrast)
        image = healthy.data + self._tumor.compute_fraction(self._get_front_mm(day)) * (contrast.lesion - healthy.data)
        if self._is_resected(day):
            image += self._tumor.compute_fraction(CORE_RADIUS_MM) * (contrast.csf - image)
        return healthy.with_data(image * self._texture)

    def _draw_landmarks(self, front_mm: float) -> np.ndarray:
        """Points on the border of gray and white matter; most lie near the tumor, where tissue moves."""
        arrival_mm, white = self._tumor.arrival_mm, icbm.load_white_matter()
        candidates = (abs(white.data - 0.5) < 0.2) & (head.get_template_depth().data > 6) & (arrival_mm > front_mm + 4)
        weights = np.exp(-arrival_mm[candidates].astype(float) / 8)
        selected = self._rng.choice(np.argwhere(candidates), _LANDMARK_COUNT, replace=False, p=weights / weights.sum())
        return apply_affine(white.grid.affine, selected.T)
