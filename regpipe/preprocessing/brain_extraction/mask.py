"""Template-based brain extraction, for a whole head or a skull-stripped image."""

from regpipe.core.intensity import compute_foreground_mask, flatten_bias_field, subtract_black_level
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.errors import ImplausibleError
from regpipe.preprocessing.brain_extraction.surface import fit_brain_surface
from regpipe.preprocessing.template_registration.search import TemplateFit, register_template, resample_template_brain

MIN_BRAIN_ML, MAX_BRAIN_ML = 500, 2200
_MIN_FOREGROUND_ML = 300
_MAX_SKULL_STRIPPED_RATIO = 1.2  # of the foreground's volume to the template brain's
_MIN_COVERAGE = 0.25
_MIN_MUTUAL_INFORMATION = 0.15
_MIN_TISSUE_FRACTION = 0.7
_MIN_EDGE_CONTRAST = 0.25
_MAX_ROTATION_DEGREES = 65


def extract_brain(image: Volume, tumor_mask: Volume | None, name: str) -> tuple[Volume, TemplateFit]:
    """Return the brain mask, with the tumor, on the grid of `image`, and the template registration.

    Raises:
        ImplausibleError: If a plausibility check fails. The message starts with `name`.
    """

    def check_result(is_plausible: bool, cause: str) -> None:
        if not is_plausible:
            raise ImplausibleError(f"{name}: brain extraction failed: {cause}; supply a brain mask")

    brain = compute_foreground_mask(image)
    if brain.nonzero_ml < _MIN_FOREGROUND_ML:
        raise ImplausibleError(
            f"{name}: has only {brain.nonzero_ml:.0f} ml of tissue, too little for a head; check that it is a scan "
            "and not a mask, and that its header is in mm. For a thin slab or an animal, supply a brain mask"
        )
    box = find_bounding_box(brain.data)  # empty slices are not part of the field of view
    foreground, cropped_tumor = brain.crop(box), tumor_mask and tumor_mask.crop(box)
    check_result(min(foreground.data.shape) > 1, "the foreground lies in one slice")
    head = flatten_bias_field(subtract_black_level(image.crop(box), foreground))

    fit = register_template(head, cropped_tumor, trust_header=False)
    check_result(fit.mutual_information >= _MIN_MUTUAL_INFORMATION, "the image does not resemble the template")
    check_result(fit.coverage >= _MIN_COVERAGE, f"the image covers only {fit.coverage:.0%} of the registered template")
    check_result(
        not fit.is_at_bound and fit.tissue_fraction >= _MIN_TISSUE_FRACTION, "no region has a brain's size and shape"
    )
    check_result(
        fit.rotation_degrees <= _MAX_ROTATION_DEGREES,
        f"the head is rotated by {fit.rotation_degrees:.0f} degrees, so the header's orientation may be wrong",
    )

    if foreground.nonzero_ml > _MAX_SKULL_STRIPPED_RATIO * resample_template_brain(head.grid, fit.affine).nonzero_ml:
        surface_mask, edge_contrast = fit_brain_surface(head, fit.affine, cropped_tumor)
        check_result(edge_contrast >= _MIN_EDGE_CONTRAST, "the image has no edge at the template's brain surface")
        brain.data[box] &= surface_mask.data
    if tumor_mask:
        brain = brain.with_data(brain.data | tumor_mask.data)
    volume_ml = brain.nonzero_ml
    check_result(fit.coverage * MIN_BRAIN_ML <= volume_ml <= MAX_BRAIN_ML, f"the mask's volume is {volume_ml:.0f} ml")
    return brain, fit
