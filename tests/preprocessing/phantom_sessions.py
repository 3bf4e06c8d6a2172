"""Sessions made from the scans of `phantom`."""

from dataclasses import replace

import nibabel as nib

from regpipe.io.session import read_session


def read_phantom(scan, **fields):
    files = {"flair": scan.image, "brain_mask": scan.brain, "tumor_mask": scan.tumor, "labels": scan.labels}
    return replace(read_session(files), **fields)


def edit_image(image, edit):
    """A copy of a nibabel image, whose array `edit` has modified in place."""
    data = image.get_fdata(dtype="f4").copy()
    edit(data)
    return nib.Nifti1Image(data, image.affine)
