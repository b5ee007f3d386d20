import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from truing.core.errors import InputError
from truing.data.images import image_files, read_image, thumbnail

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def with_red_and_green_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")


@pytest.mark.parametrize(
    ("content", "seen"),
    [
        (saved(Image.new("L", (4, 4), 128)), GREY),
        (saved(Image.new("I;16", (4, 4), 128 * 257)), GREY),
        (saved(Image.new("F", (4, 4), 0.503), "TIFF"), GREY),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), RED),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", icc_profile=b"damaged"), RED),
        (saved(Image.new("RGB", (4, 4), (0, 255, 0)), icc_profile=with_red_and_green_swapped()), RED),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), WHITE),
        (saved(Image.new("LA", (4, 4), (0, 127))), GREY),
        (saved(Image.new("P", (4, 4), 0), "GIF", transparency=0), WHITE),
        (saved(Image.new("RGB", (4, 4), RED), transparency=RED), WHITE),
    ],
    ids=["grey", "deep", "float", "cmyk", "bad profile", "profile", "clear", "half clear", "gif", "colour key"],
)
def test_an_image_reads_as_a_viewer_shows_it(content, seen):
    assert read_image(content, "a test").open().getpixel((1, 1)) == pytest.approx(seen, abs=2)


def test_a_thumbnail_is_upright_small_and_free_of_metadata():
    exif = Image.Exif()
    exif[274], exif[315] = 6, "Ada"
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 600, 3), dtype=np.uint8))
    content = base64.b64decode(thumbnail(read_image(saved(noise, "JPEG", exif=exif), "a test")).partition(",")[2])
    assert Image.open(io.BytesIO(content)).size == (112, 224)
    assert b"Exif" not in content


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"", "this is no image"),
        (lambda: saved(Image.effect_noise((64, 64), 50))[:900], "cannot decode the image"),
        (lambda: b"P5 10000 9000 255 ", "the image has over 80,000,000 pixels"),
        (lambda: b"P5 90000 90000 255 ", "the image has over 80,000,000 pixels"),
    ],
)
def test_a_damaged_or_enormous_image_is_named(make, reason):
    assert read_image(make(), "cat.png", lenient=True).fault().startswith(f"cat.png: {reason}")
    with pytest.raises(InputError, match=reason):
        read_image(make(), "cat.png").open()


def test_a_cut_image_that_pillow_has_opened_is_named_too():
    cut = saved(Image.effect_noise((64, 64), 50))[:900]
    assert "cat: cannot decode" in read_image(Image.open(io.BytesIO(cut)), "cat", lenient=True).fault()
    with pytest.raises(InputError, match="cat: cannot decode"):
        read_image(Image.open(io.BytesIO(cut)), "cat")


def test_a_folder_is_searched_through_links_and_a_loop_ends(write, tmp_path):
    for name in ("all/a.jfif", "all/.hidden/b.png", "all/notes.txt", "edge/c.png"):
        write(name, "")
    (tmp_path / "all/edge").symlink_to(tmp_path / "edge")
    (tmp_path / "edge/back").symlink_to(tmp_path / "all")
    assert image_files(tmp_path / "all") == [tmp_path / "all/a.jfif", tmp_path / "all/edge/c.png"]
