"""Row i of a video or an image directory is its frame i, at full precision and upright."""

import subprocess

import imagecodecs
import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageOps

from icitris_learn import DataError, open_data


def sample_pixels(shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)


def read_frames(path, row_count, **columns):
    table = pd.DataFrame({"do_a": [0] * row_count} | columns)
    table.to_csv(path / "targets.csv" if path.is_dir() else path.with_suffix(".csv"), index=False)
    return open_data(path).frames(slice(None))


def write_video(path, pixels, raw_format, options):
    ffmpeg = pytest.importorskip("imageio_ffmpeg").get_ffmpeg_exe()
    arguments = f"-v fatal -f rawvideo -pix_fmt {raw_format} -s 16x8 -i - {options}".split()
    subprocess.run([ffmpeg, *arguments, path], input=pixels.tobytes(), check=True)


def write_numbered_images(directory, names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(exist_ok=True)
        Image.new("L", (2, 2), index).save(directory / name)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(sample_pixels((4, 6, 3))).save(tmp_path / f"0.{suffix}", exif=exif)
    with Image.open(tmp_path / f"0.{suffix}") as image:
        np.testing.assert_array_equal(read_frames(tmp_path, 1)[0], ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("suffix", "channels", "encode"),
    [
        *(("png", channels, imagecodecs.png_encode) for channels in ((), (2,), (3,), (4,))),
        *(("tif", channels, imagecodecs.tiff_encode) for channels in ((), (3,))),
        (
            "tif",
            (3,),
            lambda x: imagecodecs.tiff_encode(
                np.moveaxis(x, -1, 0).copy(), photometric="rgb", planarconfig="separate"
            ),
        ),
        ("ppm", (3,), lambda x: b"P6 6 5 65535\n" + x.astype(">u2").tobytes()),
        ("ppm", (3,), lambda x: b"P3 6 5 65535\n" + " ".join(map(str, x.flat)).encode()),
        ("pgm", (), lambda x: b"P5 6 5 65535\n" + x.astype(">u2").tobytes()),
    ],
)
def test_16_bit_images_are_exact(tmp_path, suffix, channels, encode):
    pixels = sample_pixels((5, 6, *channels), np.uint16)
    (tmp_path / f"0.{suffix}").write_bytes(encode(pixels))
    np.testing.assert_array_equal(read_frames(tmp_path, 1)[0], pixels)


@pytest.mark.parametrize("dtype", ["i1", "u4", "f4", "f8"])
@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 3)])
def test_deep_tiff_keeps_its_type(tmp_path, dtype, shape):
    pixels = sample_pixels(shape, np.uint32).astype(dtype)
    photometric = "rgb" if len(shape) == 3 else "minisblack"
    (tmp_path / "0.tif").write_bytes(imagecodecs.tiff_encode(pixels, photometric=photometric))
    np.testing.assert_array_equal(read_frames(tmp_path, 1)[0], pixels, strict=True)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_file_with_several_images_is_rejected(tmp_path, suffix):
    first, second = (Image.new("L", (2, 2), level) for level in (0, 9))
    first.save(tmp_path / f"0.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(DataError, match=r"save each .*in its own file"):
        read_frames(tmp_path, 1)


def test_palettes_and_transparency_become_rgba(tmp_path):
    palette_image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette_image.putpalette([10, 20, 30, 40, 50, 60])
    palette_image.save(tmp_path / "0.png")
    palette_image.save(tmp_path / "1.png", transparency=0)
    Image.frombytes("L", (2, 1), bytes([7, 9])).save(tmp_path / "2.png", transparency=9)
    assert read_frames(tmp_path, 3)[:, 0].tolist() == [
        [[10, 20, 30, 255], [40, 50, 60, 255]],
        [[10, 20, 30, 0], [40, 50, 60, 255]],
        [[7, 7, 7, 255], [9, 9, 9, 0]],
    ]


@pytest.mark.parametrize(
    "stems",
    [
        "0.0 0.25 0.5 0.75 1.0 1.125 10.0",
        "t=0s t=0.05s t=0.1s t=1s",
        "0,25 0,5 1",
        "-1.5 -1.25 0 5e-05 0.001",
        "1700000000.099999999 1700000000.1 1700000000.100000001",
        "t0p25 t0p5 t1p0",
        "5.0e-01 2.0e+01 1.0e+02",
        "frame-1 frame-2 frame-10",
        "1.1 1.2 1.9 1.10 2.1",
        "t_0_0 t_0_25 t_0_5 t_0_75 t_1_0",
        "t-0 t-0-05 t-0-1 t-0-15 t-1",
        "t_0s0 t_0s25 t_0s5 t_0s75 t_1s0",
        "e1s0 e1s5 e1s10 e2s0",
        "t_-0_50 t_-0_25 t_0_00",
        "0_0_rgb 0_125_rgb 0_25_rgb 0_375_rgb",
        "2_0_25_1 2_0_5_1 2_0_75_1 2_1_0_1",
        "ep_1_0 ep_1_5 ep_1_10 ep_1_15",
        "ep_0_0 ep_0_8 ep_0_16 ep_0_24 ep_1_0",
        "run_1_2/0_001 run_1_10/0_001",
        "1700000000.90000000 1700000000.123456780",
        "10.0.9 10.0.10 10.1.0",
    ],
)
def test_names_are_ordered_by_their_numbers(tmp_path, stems):
    write_numbered_images(tmp_path, names := [f"{stem}.png" for stem in stems.split()])
    assert read_frames(tmp_path, len(names))[:, 0, 0].tolist() == [*range(len(names))]


@pytest.mark.parametrize(
    ("column", "pattern"),
    [
        ("image_path", "rgb/{:03}.png"),
        ("Bild", "{:03}.PNG"),
        ("source", r"C:\data\rgb\{:03}.png"),
        ("recording", "'{:03}.png'"),
        ("img", "rgb/{:03}"),
        ("image_id", "{}"),
    ],
)
def test_column_that_lists_the_images_sets_their_order(tmp_path, column, pattern):
    write_numbered_images(tmp_path, [f"rgb/{index:03}.png" for index in range(4)])
    frames = read_frames(tmp_path, 3, **{column: [pattern.format(index) for index in (3, 0, 2)]})
    assert frames[:, 0, 0].tolist() == [3, 0, 2]


@pytest.mark.parametrize(
    ("stems", "columns"),
    [
        ("9fa 0c1 e77", {"key": ["9fa", "0c1", "e77"]}),
        ("c a b", {"": ["c", "a", "b"]}),
        ("im_17 im_5 im_230", {"id": [17, 5, 230]}),
        ("0.50 0.10 0.25", {"image": ["0.50", "0.10", "0.25"]}),
        ("red/0 red/1 blue/0", {"episode": ["red", "red", "blue"]}),
    ],
)
def test_table_sets_the_order_without_file_names(tmp_path, stems, columns):
    write_numbered_images(tmp_path, [f"{stem}.png" for stem in stems.split()])
    assert read_frames(tmp_path, 3, **columns)[:, 0, 0].tolist() == [0, 1, 2]


def test_subdirectory_that_returns_is_no_episode(tmp_path):
    write_numbered_images(tmp_path, names := ["a/1.png", "b/1.png", "a/2.png"])
    read_frames(tmp_path, 3, file=names)
    assert len(open_data(tmp_path)) == 2


@pytest.mark.parametrize("stems", ["31-01-2026 01-02-2026", "t_0_25 t_0_7"])
def test_names_with_two_possible_orders_require_a_listing(tmp_path, stems):
    write_numbered_images(tmp_path, names := [f"{stem}.png" for stem in stems.split()])
    with pytest.raises(DataError, match="add a column that lists"):
        read_frames(tmp_path, 2)
    assert read_frames(tmp_path, 2, file=names)[:, 0, 0].tolist() == [0, 1]


def test_ambiguous_or_missing_image_names_are_rejected(tmp_path):
    write_numbered_images(tmp_path, ["a.png", "b.png"])
    with pytest.raises(DataError, match=r"line 3, column 'rgb' holds 'c\.png'"):
        read_frames(tmp_path, 2, rgb=["a.png", "c.png"])
    write_numbered_images(tmp_path, ["d.png"])
    with pytest.raises(DataError, match="column 'stem' holds 'c'"):
        read_frames(tmp_path, 3, stem=["b", "a", "c"])
    with pytest.raises(DataError, match="list different images; --ignore"):
        read_frames(tmp_path, 2, rgb=["a.png", "b.png"], depth=["b.png", "a.png"])


def test_frame_counter_may_restart_in_each_subdirectory(tmp_path):
    write_numbered_images(tmp_path, [f"{run}/{index}.png" for run in "ab" for index in range(5)])
    frames = read_frames(tmp_path, 10, frame=[1, 2, 3, 4, 5, 1, 2, 3, 5, 6])
    assert frames[:, 0, 0].tolist() == [*range(10)]
    assert [len(episode) for episode in open_data(tmp_path).episodes()] == [5, 3, 2]


def test_image_past_pillows_own_limit_is_reported_as_too_large(tmp_path):
    (tmp_path / "0.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(DataError, match="too many pixels"):
        read_frames(tmp_path, 1)


@pytest.mark.parametrize(
    ("raw_format", "stored_format", "channel_count", "dtype"),
    [
        ("rgb24", "bgr0", 3, np.uint8),
        ("rgba", "bgra", 4, np.uint8),
        ("rgb48le", "gbrp16le", 3, np.uint16),
        ("gray16le", "gray16le", 1, np.uint16),
    ],
)
def test_video_with_irregular_timestamps_is_exact(
    tmp_path, raw_format, stored_format, channel_count, dtype
):
    pixels = sample_pixels((20, 8, 16, channel_count), dtype)
    options = "-vf settb=1/1000,setpts=N*N*5 -enc_time_base 1/1000 -fps_mode passthrough -c:v ffv1"
    path = tmp_path / "clip.mkv"
    write_video(path, pixels, raw_format, f"{options} -pix_fmt {stored_format}")
    expected = pixels.repeat(3, -1) if channel_count == 1 else pixels
    np.testing.assert_array_equal(read_frames(path, 20), expected, strict=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clip.webm", "-c:v libvpx -pix_fmt yuva420p -auto-alt-ref 0"),
        ("clip.webm", "-c:v libvpx-vp9 -pix_fmt yuva420p"),
        ("clip.mov", "-vf split[a][b];[a]palettegen[p];[b][p]paletteuse -c:v png"),
    ],
)
def test_video_keeps_alpha_that_its_pixel_format_does_not_show(tmp_path, name, options):
    pixels = np.full((3, 8, 16, 4), 255, np.uint8)
    pixels[1, :, :8, 3] = pixels[2, :, 8:, 3] = 0
    write_video(tmp_path / name, pixels, "rgba", options)
    np.testing.assert_allclose(read_frames(tmp_path / name, 3)[..., 3], pixels[..., 3], atol=16)
