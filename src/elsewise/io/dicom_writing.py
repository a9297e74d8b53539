"""Images and volumes as DICOM secondary captures.

Each file is built from nothing, so no identifier of a patient can pass into its header.
"""

from pathlib import Path
from typing import Any

import numpy as np

from elsewise.data.kinds import Picture
from elsewise.errors import InputError
from elsewise.extras import require
from elsewise.io.dicom_files import LPS_TO_RAS

# The standard wants these in every file, but lets them be empty.
_EMPTY = (
    "PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber "
    "ReferringPhysicianName PatientOrientation Laterality"
)


def fits_dicom(kind: Picture) -> bool:
    channels = kind.shape[kind.spatial_axes :]
    return channels in ((), (1,)) or (channels == (3,) and kind.dtype in ("uint8", "uint16"))


def write_dicom(path: Path, pixels: np.ndarray, kind: Picture, affine: np.ndarray) -> None:
    """A file for an image, and a folder of slices for a volume. Each is a patient of its own."""
    pydicom = require("pydicom", "files")
    new_uid = pydicom.uid.generate_uid
    if not np.isfinite(pixels).all():
        raise InputError(f"DICOM cannot hold {path.name}, which is missing. Leave its row out.")
    pixels = pixels[..., 0] if pixels.shape[kind.spatial_axes :] == (1,) else pixels
    stored, tags = _stored(pixels, kind)
    tags |= dict.fromkeys(_EMPTY.split(), "") | {
        "SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage,
        "StudyInstanceUID": (study := new_uid(None)),
        "SeriesInstanceUID": new_uid(None),
        "SeriesNumber": 1,
        "PatientName": "SYNTHETIC^",
        "PatientID": f"SYNTHETIC-{study[-12:]}",
        "Modality": kind.modality or "OT",
        "ImageType": ["DERIVED", "SECONDARY"],
        "ConversionType": "SYN",
        "SyntheticData": "YES",
        "SeriesDescription": "Synthetic, not for diagnosis",
        "DerivationDescription": "Made by Elsewise. It may show what never was.",
    }
    files: dict[Path, tuple[np.ndarray, dict[str, Any]]] = {}
    if kind.spatial_axes == 2:
        files[path] = stored, {"PixelSpacing": _decimals(kind.spacing)} if kind.spacing else {}
    else:
        path.mkdir()
        tags["FrameOfReferenceUID"] = new_uid(None)
        for number in range(stored.shape[2]):
            plane, geometry = _axial_slice(stored, affine, number)
            files[path / f"{number + 1:04d}.dcm"] = plane, geometry
    for number, (target, (plane, geometry)) in enumerate(files.items(), 1):
        file = pydicom.Dataset()
        colour = "RGB" if plane.ndim == 3 else "MONOCHROME2"
        file.set_pixel_data(np.ascontiguousarray(plane), colour, 8 * plane.itemsize)
        file.update(tags | geometry | {"SOPInstanceUID": new_uid(None), "InstanceNumber": number})
        file.save_as(target, enforce_file_format=True)


def _stored(pixels: np.ndarray, kind: Picture) -> tuple[np.ndarray, dict[str, Any]]:
    """In 8 or 16 bits. Other values are spread over 16, which is exact for most whole numbers."""
    tags: dict[str, Any] = {}
    stored, low, slope = pixels, 0.0, 1.0
    if pixels.dtype.name not in ("uint8", "uint16", "int16"):
        low = float(pixels.min())
        slope = (float(pixels.max()) - low) / 65535
        slope = 1.0 if slope == 0 or (slope <= 1 and pixels.dtype.kind != "f") else slope
        stored = np.rint((pixels.astype(float) - low) / slope).astype(np.uint16)
        intercept, written_slope = _decimals([low, slope])
        tags = {"RescaleIntercept": intercept, "RescaleSlope": written_slope, "RescaleType": "US"}
    if kind.padding is not None and (pixels == kind.padding).any():
        tags["PixelPaddingValue"] = int(stored[pixels == kind.padding][0])
    return stored, tags


def _axial_slice(
    voxels: np.ndarray, affine: np.ndarray, number: int
) -> tuple[np.ndarray, dict[str, Any]]:
    """With its first two axes reversed, so that a volume in RAS is shown as radiologists expect."""
    lps = LPS_TO_RAS @ affine
    across, down, step = -lps[:3, 0], -lps[:3, 1], lps[:3, 2]
    spacing = np.linalg.norm([down, across], axis=1)
    corner = lps @ [voxels.shape[0] - 1, voxels.shape[1] - 1, number, 1]
    return voxels[::-1, ::-1, number].swapaxes(0, 1), {
        "ImagePositionPatient": _decimals(corner[:3]),
        "ImageOrientationPatient": _decimals([*across / spacing[1], *down / spacing[0]]),
        "PixelSpacing": _decimals(spacing),
        "SliceThickness": _decimals([np.linalg.norm(step)])[0],
    }


def _decimals(numbers: Any) -> list[str]:
    """DICOM allows a number 16 characters."""
    return [f"{number:.9g}" for number in numbers]
