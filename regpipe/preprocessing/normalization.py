"""Brain extraction, bias correction and affine registration to the ICBM template, for one session."""

from dataclasses import replace

from regpipe.core.intensity import subtract_black_level
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads, parallel_map
from regpipe.data.cohort import BUILT_IN_SOURCE
from regpipe.data.session import Session
from regpipe.preprocessing.bias_correction.correction import correct_bias
from regpipe.preprocessing.brain_extraction.mask import extract_brain
from regpipe.preprocessing.template_registration.parameters import build_parameters, build_template_affine
from regpipe.preprocessing.template_registration.search import (
    MIN_TEMPLATE_DICE,
    compute_template_dice,
    refine_template_fit,
    register_template,
)


@limit_threads(None)  # scipy has its own BLAS, which may have been loaded after the caller's limit was set
def normalize_session(session: Session) -> Session:
    """Fill in `brain_mask`, `corrected_image` and `template_affine`, and correct the secondary images' bias.

    A supplied brain mask is kept. The secondary images must be coregistered.

    Raises:
        ImplausibleError: If there is no brain mask and no plausible one can be estimated.
    """
    tumor, brain, initial_fit = session.lesion_mask, session.brain_mask, None
    if brain is None:
        brain, initial_fit = extract_brain(session.image, tumor, session.name)
        session = replace(session, brain_mask=brain, sources={"brain": BUILT_IN_SOURCE} | session.sources)

    normal_mask = session.normal_mask
    corrected = correct_bias(session.image, normal_mask, exclude_lesions=tumor is None)
    stripped = subtract_black_level(corrected, brain)
    fit = refine_template_fit(initial_fit, stripped, tumor) if initial_fit else register_template(stripped, tumor)
    affine = fit.affine
    session = session.add_measurements(template_dice=(dice := compute_template_dice(brain, affine)))
    if dice < MIN_TEMPLATE_DICE:
        session = session.add_issue(
            "template", "the template does not fit the brain mask, so it is only centered on it"
        )
        affine = build_template_affine(build_parameters(brain.centroid))

    images = session.secondary_images
    results = parallel_map(lambda image: correct_bias(image, resample_volume(normal_mask, image.grid)), images.values())
    images = dict(zip(images, results, strict=True))
    outputs = {session.primary_column: corrected} | images
    if skipped := [contrast for contrast, image in session.images.items() if outputs[contrast] is image]:
        message = f"N4 did not run on {', '.join(skipped)}: the normal tissue is too small or has a constant intensity"
        session = session.add_issue("bias_correction", message)
    return replace(session, corrected_image=corrected, template_affine=affine, secondary_images=images)
