"""MR series as a scanner would write them, one file per slice."""

import numpy as np
import pydicom
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

PATIENT_NAME = "Doe^Jane"


def write_series(directory, data, affine, number=5, edit=None, **tags):
    """Write (i, j, k) integers with a RAS affine, and return the files. `edit(dataset, k)` changes a slice's tags."""
    directory.mkdir(exist_ok=True, parents=True)
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    paths = []
    for k in range(data.shape[2]):
        dataset = pydicom.Dataset()
        dataset.update(
            {
                "SOPClassUID": MRImageStorage,
                "SOPInstanceUID": generate_uid(entropy_srcs=[f"{number} {k} {tags}"]),
                "StudyInstanceUID": generate_uid(entropy_srcs=["study"]),
                "SeriesInstanceUID": generate_uid(entropy_srcs=[f"{number} {tags}"]),
                "Modality": "MR",
                "Manufacturer": "SIEMENS",
                "PatientName": PATIENT_NAME,
                "PatientID": PATIENT_NAME,
                "SeriesDescription": f"FLAIR of {PATIENT_NAME}",
                "ImageComments": PATIENT_NAME,
                "StudyDate": "20210325",
                "StudyTime": "101500",
                "ImageType": ["ORIGINAL", "PRIMARY", "M"],
                "RepetitionTime": 9000,
                "PatientPosition": "HFS",
                "SeriesNumber": number,
                "InstanceNumber": k + 1,
                "ImagePositionPatient": (lps @ [0, 0, k, 1])[:3].round(6).tolist(),
                "ImageOrientationPatient": (lps[:3, :2] / spacing[:2]).T.ravel().round(8).tolist(),
                "PixelSpacing": spacing[1::-1].round(6).tolist(),
                "SliceThickness": round(0.8 * spacing[2], 6),
                **tags,
            }
        )
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.set_pixel_data(data[..., k].T.astype("i2"), "MONOCHROME2", 16, generate_instance_uid=False)
        if edit:
            edit(dataset, k)
        paths.append(directory / f"{PATIENT_NAME}.{dataset.SOPInstanceUID[-12:]}")  # file names are not in slice order
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths
