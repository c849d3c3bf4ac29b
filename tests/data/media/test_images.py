import io

import numpy as np
import pytest
from PIL import Image

from elm.data.media import Media, read_media
from elm.data.media.images import decode_image, grid_positions, make_tile
from elm.errors import DataError
from tests.pictures import data_url, noise

PIXELS = np.asarray(noise(6, 4))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Media("x", file.getvalue())


def test_a_phones_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    stored = saved(Image.fromarray(PIXELS), "JPEG", exif=exif)
    expected = np.rot90(np.asarray(Image.open(io.BytesIO(stored.content))), -1)
    np.testing.assert_array_equal(decode_image(stored), expected)
    np.testing.assert_array_equal(decode_image(read_media(Image.open(io.BytesIO(stored.content)), "x", None)), expected)


def test_alpha_is_laid_on_white_and_grey_fills_all_channels():
    alpha = np.uint8([[255, 0] * 3] * 4)[..., None]
    layered = decode_image(saved(Image.fromarray(np.concatenate([PIXELS, alpha], axis=-1))))
    np.testing.assert_array_equal(layered, np.where(alpha, PIXELS, 255))
    for grey in PIXELS[..., 0], PIXELS[..., 0].astype(np.uint16) * 257:
        np.testing.assert_array_equal(decode_image(saved(Image.fromarray(grey))), PIXELS[..., :1].repeat(3, -1))


@pytest.mark.parametrize(
    ("media", "message"),
    [
        (Media("x", b"<html>"), "not an image of a type"),
        (Media("x", saved(noise(64, 64), "JPEG").content[:-900]), "broken image"),
        (saved(Image.new("1", (9000, 9000))), "limit of 67,108,864 pixels"),
        (saved(noise(4, 4), "GIF", save_all=True, append_images=[noise(4, 4, 1)]), "reads no video"),
    ],
)
def test_a_bad_image_is_refused(media, message):
    with pytest.raises(DataError, match=message):
        decode_image(media)


def test_without_a_folder_no_path_is_opened(tmp_path):
    noise(4, 4).save(tmp_path / "a.png")
    assert read_media("a.png", "x", tmp_path).read() == read_media(data_url(noise(4, 4)), "x", None).read()
    with pytest.raises(DataError, match="opens no path"):
        read_media(str(tmp_path / "a.png"), "x", None)


def test_a_tiles_windows_are_adjacent_and_its_order_undoes_that():
    tile = make_tile(np.arange(2 * 3).reshape(2, 3, 1), merge=1, window=2)
    assert tile.pixels.ravel().tolist() == [0, 1, 3, 4, 2, 5]
    assert tile.places[:, 4].tolist() == [0, 1, 2, 3, 0, 1]
    assert tile.pixels[tile.order].ravel().tolist() == list(range(6))


def test_text_after_an_image_goes_on_from_its_longer_side():
    positions = grid_positions(np.array([0, 1, 1, 1, 0], bool), [(1, 3)])
    assert positions.tolist() == [[0, 0, 0], [1, 1, 1], [1, 1, 2], [1, 1, 3], [4, 4, 4]]


def test_a_16_bit_pgm_keeps_its_shades_and_floats_are_refused():
    pgm = Media("x", b"P5 3 1 65535\n" + np.array([0, 0x8080, 0xFFFF], ">u2").tobytes())
    assert np.asarray(decode_image(pgm))[0, :, 0].tolist() == [0, 128, 255]
    with pytest.raises(DataError, match="32-bit pixels"):
        decode_image(saved(Image.fromarray(np.full((2, 2), 0.5, np.float32)), "TIFF"))


def test_a_name_may_begin_with_a_tilde(tmp_path):
    noise(4, 4).save(tmp_path / "~draft.png")
    assert read_media("~draft.png", "x", tmp_path).read() == (tmp_path / "~draft.png").read_bytes()
