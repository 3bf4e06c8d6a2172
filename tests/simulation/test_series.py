import numpy as np
from scipy import ndimage

from regpipe.core.affine import apply_affine
from regpipe.simulation.series import Series


def test_true_velocities_align_all_contrasts_of_an_unaligned_series():
    series = Series(np.random.default_rng(2), 2, spacing=4, aligned=False)
    stack, (first, second) = series.with_contrasts(["flair", "t1", "t1ce", "t2"]), series.truth.to_deformations()
    points = stack.grid.get_points()[:, stack.brain_masks[0]]
    indices = apply_affine(stack.grid.inverse, second.forward(first.inverse(points)))
    assert np.median(np.linalg.norm(second.forward(first.inverse(points)) - points, axis=0)) > 2
    for name, images in stack.secondary_images.items():
        first_values, unregistered = (image[stack.brain_masks[0]] for image in images.values())
        warped = ndimage.map_coordinates(images[1], indices, order=1)
        assert np.corrcoef(first_values, warped)[0, 1] > np.corrcoef(first_values, unregistered)[0, 1] + 0.1
        assert (images[0][series.get_tissue_labels(0) == 1].mean() > 0) == (name == "t2")
