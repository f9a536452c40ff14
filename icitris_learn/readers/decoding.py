"""Image and video files as upright arrays at their full precision."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageFile, ImageSequence

from icitris_learn.errors import DataError
from icitris_learn.readers.arrays import report_decoding_errors

MAX_PIXELS = 2**25
GRAY_MODES = "1", "L", "LA"
# WebM stores alpha as side data, which ffmpeg's default decoders skip.
ALPHA_DECODERS = {"vp8": ["-codec:v", "libvpx"], "vp9": ["-codec:v", "libvpx-vp9"]}
# ffmpeg's output formats by (is deep, has alpha): name, channel count and sample type.
VIDEO_FORMATS = {
    (False, False): ("rgb24", 3, "u1"),
    (False, True): ("rgba", 4, "u1"),
    (True, False): ("rgb48le", 3, "<u2"),
    (True, True): ("rgba64le", 4, "<u2"),
}


def decode_images(files: Sequence[Path]) -> Generator[np.ndarray]:
    """Yield the images. All that have 8 bits get the smallest mode that loses nothing of any."""
    has_color = has_alpha = False
    needs_tifffile = [*map(_needs_tifffile, files)]
    for file in (file for file, is_tiff in zip(files, needs_tifffile, strict=True) if not is_tiff):
        with _open_image(file) as image:
            has_color |= image.mode not in GRAY_MODES
            has_alpha |= image.has_transparency_data
    mode = ("RGB" if has_color else "L") + "A" * has_alpha
    for file, is_tiff in zip(files, needs_tifffile, strict=True):
        yield _apply_orientation(*(_decode_tiff(file) if is_tiff else _decode_image(file, mode)))


def decode_video(path: Path) -> Generator[np.ndarray]:
    """Yield each stored frame once, whatever its timestamp."""
    if path.suffix.lower() == ".gif":
        with _open_image(path) as image:
            mode = "RGBA" if image.has_transparency_data else "RGB"
            for frame in ImageSequence.Iterator(image):
                _require_supported_size(path, *frame.size)
                yield np.asarray(frame.convert(mode))
        return
    try:
        from imageio_ffmpeg import read_frames  # type: ignore[import-untyped]
    except ImportError:
        raise DataError(f'reading {path} needs ffmpeg: pip install "icitris[video]"') from None
    with report_decoding_errors(path):
        with closing(read_frames(path.absolute(), output_params=["-frames:v", "0"])) as stream:
            metadata = next(stream)
        (width, height), source_format = metadata["size"], metadata["pix_fmt"].partition("(")[0]
        _require_supported_size(path, width, height)
        decoder = ALPHA_DECODERS.get(metadata["codec"].rstrip(","), [])

        def iterate_frames(is_deep: bool, has_alpha: bool) -> Generator[np.ndarray]:
            name, channel_count, dtype = VIDEO_FORMATS[is_deep, has_alpha]
            bit_count, passthrough = 8 * channel_count * (1 + is_deep), ["-fps_mode", "passthrough"]
            stream = read_frames(path.absolute(), name, None, decoder, passthrough, bit_count)
            with closing(stream):
                for pixels in islice(stream, 1, None):  # the first item is the metadata
                    yield np.frombuffer(pixels, dtype).reshape(height, width, channel_count)

        has_alpha = bool(re.match("yuva|gbrap|rgba|bgra|argb|abgr|ya", source_format))
        if decoder or source_format == "pal8":  # the format's name does not show transparency
            with closing(iterate_frames(False, True)) as frames:
                has_alpha = any(frame[..., 3].min() < 255 for frame in frames)
        is_deep = bool(re.search(r"(9|10|12|14|16|32|48|64)[lb]e$", source_format))
        yield from iterate_frames(is_deep, has_alpha)


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    with report_decoding_errors(path):
        try:
            with Image.open(path) as image:
                _require_supported_size(path, *image.size)
                yield image
        except Image.DecompressionBombError:
            raise DataError(f"{path} has too many pixels; scale it to {MAX_PIXELS:,}") from None


def _needs_tifffile(path: Path) -> bool:
    """Return whether `path` is a TIFF file whose type or channels Pillow may alter or reject."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    with report_decoding_errors(path), tifffile.TiffFile(path) as file:
        page = file.pages.first
        _require_supported_size(path, page.imagewidth, page.imagelength)
        if len(file.pages) > 1 and file.pages[1].shape == page.shape:
            raise DataError(f"{path} holds {len(file.pages):,} images; save each in its own file")
        return page.dtype not in (np.uint8, np.bool_) or page.samplesperpixel > 4


def _decode_tiff(path: Path) -> tuple[np.ndarray, int | None]:
    with report_decoding_errors(path), tifffile.TiffFile(path) as file:
        page = file.pages.first
        pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
        return pixels, page.tags.valueof("Orientation")


def _decode_image(path: Path, mode: str) -> tuple[np.ndarray, int | None]:
    """Return the pixels and EXIF orientation. Pillow reduces 16-bit color to 8 bits."""
    with _open_image(path) as image:
        if image.format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
            raise DataError(f"{path} is animated; save each frame in its own file")
        codec, _, offset, arguments = image.tile[0] if image.tile else ("", None, 0, None)
        if image.mode.startswith(("I", "F")):
            pixels = np.asarray(image, np.float32 if image.mode == "F" else np.uint16)
        elif image.format == "PNG" and ";16" in str(arguments):
            pixels = imagecodecs.png_decode(path.read_bytes())
        elif codec.startswith("ppm") and isinstance(arguments, tuple) and arguments[-1] > 255:
            body = path.read_bytes()[offset:]
            samples = np.frombuffer(body, ">u2") if codec == "ppm" else np.array(body.split(), "u2")
            pixels = samples.reshape(image.height, -1, 3)
        else:
            pixels = np.asarray(image.convert(mode))
        return pixels, image.getexif().get(ExifTags.Base.Orientation)


def _apply_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return pixels[
        :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
    ]


def _require_supported_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise DataError(
            f"{path} has {width} × {height} pixels; scale it to {MAX_PIXELS:,} or fewer"
        )
