"""Decodes an image, from a file, a data URL or Pillow. Pillow is imported only when one is."""

import base64
import binascii
import io
import os
import re
import struct
from typing import TYPE_CHECKING, Any

from k3jax.errors import UserError, require
from k3jax.extras import import_extra
from k3jax.files import as_path

if TYPE_CHECKING:
    from PIL.Image import Image as Decoded

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Those that Moonshot's API takes.
MOST_PIXELS = 2**27  # Enough for a camera of 108 megapixels.
LONGEST_SIDE = 2**16 - 1  # A JPEG's own limit. Pillow's filter needs memory in proportion to it.
_ORIENTATION = 0x0112
# What each value of that tag asks for. Pillow's `exif_transpose` fails on a fault in any other tag.
_TURNS: dict[object, str] = {
    **{2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"},
    **{6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"},
}
_NAMES = "PNG, JPEG, WebP or GIF"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ADDRESS = re.compile(r"(?!gs:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)

type ImageSource = "str | os.PathLike[str] | bytes | Decoded"


def from_data_url(url: Any) -> bytes:
    start = _DATA_URL.match(url) if isinstance(url, str) else None
    if not start:
        raise UserError(
            f"An image must be a data URL, like data:image/png;base64,iVBOR..., not {url!r:.60}; "
            "k3jax never fetches an address."
        )
    try:
        return base64.b64decode("".join(url[start.end() :].split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise UserError(f"An image's data URL is not base64 ({error}); encode it again.") from None


def image_bytes(
    source: "str | os.PathLike[str] | bytes", folder: str | os.PathLike[str] = ""
) -> bytes:
    """Takes a file's contents, a data URL or a path, which may be relative to `folder`."""
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    require(
        isinstance(source, str | os.PathLike),
        f"An image must be a path, a data URL, bytes or a Pillow image, not {source!r:.60}.",
    )
    if isinstance(source, str) and (source[:5].lower() == "data:" or _ADDRESS.match(source)):
        return from_data_url(source)
    path = as_path(folder) / os.path.expanduser(source) if folder else as_path(source)
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"The image {path!s:.200} cannot be read ({cause}); check its path."
        ) from None


def decode_image(source: ImageSource, came_from: object = None) -> "Decoded":
    """Its first frame, upright as its orientation tag asks, and with 8 bits a channel.

    `came_from` is the path that a file's contents were read from, for the errors to name.

    Raises:
        ValueError: It is of another format, too large, or damaged.
    """
    pillow = import_extra("PIL.Image", "images")
    named = came_from or source
    name = f"The image {named}" if _is_path(named) else "An image"
    try:
        image: Any = source
        if not isinstance(source, pillow.Image):  # This reads only its header.
            image = pillow.open(io.BytesIO(image_bytes(image)), formats=FORMATS)
        width, height = image.size
        require(width and height, f"{name} has no pixels.")
        if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
            raise pillow.DecompressionBombError
        image.load()
        turn = _TURNS.get(_orientation(image))
        return _with_8_bits(image.transpose(pillow.Transpose[turn]) if turn else image)
    except UserError:
        raise
    except pillow.UnidentifiedImageError:
        raise UserError(f"{name} is not a whole {_NAMES} file; save it as one.") from None
    except pillow.DecompressionBombError:
        limits = f"{MOST_PIXELS:,} pixels, or {LONGEST_SIDE:,} on a side"
        raise UserError(f"{name} has more than {limits}; shrink it.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(f"{name} is damaged or cut short ({error}); save it again.") from None


def _orientation(image: "Decoded") -> object:
    """A viewer shows an image whose tags it cannot read as it is stored."""
    try:
        return image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):
        return None


def _is_path(source: object) -> bool:
    return isinstance(source, os.PathLike) or (
        isinstance(source, str) and source[:5].lower() != "data:"
    )


def _with_8_bits(image: "Decoded") -> "Decoded":
    """Pillow would clip 16-bit greys, which leaves nearly all of them white."""
    if not image.mode.startswith("I"):
        return image
    import numpy as np
    from PIL import Image

    values = np.asarray(image)
    grey = Image.fromarray((values.clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(255 * (values != clear).astype(np.uint8)))
    return grey
