import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image, ImageOps

import elsewise as ew
from elsewise.io.writers import write_dataset


def folder_of(tmp_path, *names):
    pd.DataFrame({"file_name": names, "dose": 0.5}).to_csv(tmp_path / "metadata.csv", index=False)
    return tmp_path


def pixels(shape, dtype="uint8"):
    top = 1 if dtype == "float32" else np.iinfo(dtype).max
    return (top * np.random.default_rng(0).random(shape)).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("channels", [(), (3,), (4,)])
def test_a_written_folder_reads_back_exactly(tmp_path, dtype, channels):
    images = pixels((2, 5, 7, *channels), dtype)
    write_dataset(
        ew.Dataset(pd.DataFrame({"dose": [0.5, 1.5]}), arrays={"image": images}), tmp_path / "out"
    )
    data = ew.read(tmp_path / "out")
    assert data["image"].dtype == dtype and np.array_equal(data["image"], images)
    assert data["dose"].tolist() == [0.5, 1.5]


def test_sixteen_bit_colour_png_keeps_its_low_byte(tmp_path):
    image = pixels((5, 7, 3), "uint16")
    (tmp_path / "A.PNG").write_bytes(imagecodecs.png_encode(image))
    assert np.array_equal(ew.read(folder_of(tmp_path, "A.PNG"))["image"][0], image)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_agrees_with_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels((5, 7, 3))).save(tmp_path / "a.JPG", exif=exif)
    with Image.open(tmp_path / "a.JPG") as image:
        assert np.array_equal(
            ew.read(folder_of(tmp_path, "a.JPG"))["image"][0], ImageOps.exif_transpose(image)
        )


def test_mixed_sizes_need_resize(tmp_path):
    Image.new("L", (8, 6), 9).save(tmp_path / "a.png")
    Image.new("L", (5, 5), 200).save(tmp_path / "b.png")
    pd.DataFrame({"PATH": ["a.png", "b.png"], "dose": [1, 2]}).to_csv(
        tmp_path / "cases.csv", index=False
    )
    options = {"metadata": "cases.csv", "file_column": "path"}
    with pytest.raises(ew.InputError, match="b.png is.*resize="):
        ew.read(tmp_path, **options)
    images = ew.read(tmp_path, resize=(4, 3), **options)["image"]
    assert images.shape == (2, 4, 3) and images[:, 0, 0].tolist() == [9, 200]


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("gone.png", lambda path: None, "lacks the listed files 'gone.png'"),
        ("bad.png", lambda path: path.write_bytes(b"no image"), "bad.png is corrupt"),
        ("bad.tif", lambda path: path.write_bytes(b"no image"), "bad.tif is corrupt"),
        ("scan.dcm", lambda path: path.write_bytes(b""), "16-bit PNG or TIFF"),
        ("scan.nii.gz", lambda path: path.write_bytes(b""), "scan.nii.gz is corrupt"),
        ("stack.tif", lambda path: tifffile.imwrite(path, pixels((6, 5, 7))), "stack or volume"),
        (
            "huge.png",
            lambda path: Image.new("1", (8000, 8000)).save(path),
            "over 50,000,000 pixels",
        ),
    ],
)
def test_an_unusable_file_is_named(tmp_path, name, make, message):
    make(tmp_path / name)
    with pytest.raises(ew.InputError, match=message):
        ew.read(folder_of(tmp_path, name))
