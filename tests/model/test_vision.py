"""Images: their preprocessing, the tower and splicing, against Moonshot's own code."""

import base64
import dataclasses
import io
import subprocess
import sys
import zlib

import jax
import numpy as np
import optax
import PIL.Image
import PIL.ImageOps
import pytest

import k3jax
from k3jax.image_files import decode_image
from k3jax.model import vision
from k3jax.model.images import grid_of, most_tokens, preprocess, resized
from k3jax.model.types import kernel_options
from tests.helpers import GOLDEN, TOY, assert_golden_gradients, golden, relative_error

FILES = [GOLDEN / "k3-vision" / f"image{number}.png" for number in range(2)]
K3 = k3jax.ModelConfig(**TOY, vision_layers=1, image_id=63)


def in_reading_order(x, image):
    """The reference has an image's patches row by row, and not square by square."""
    squares = np.reshape(x, (*image.grid, 2, 2, -1))
    return squares.swapaxes(1, 2).reshape(4 * len(image), -1)


def test_every_golden_stage():
    model, expected = golden("k3-vision")
    images = [preprocess(file, model.config) for file in FILES]
    assert [[1, 2 * rows, 2 * columns] for rows, columns in (x.grid for x in images)] == expected[
        "grid_thws"
    ].tolist()

    @jax.jit
    def stages(tower, pixels, places):
        layout, values = vision.layout_of(places, 2, None), vision.normalized(pixels, model.config)
        embedded = tower.embed(values, layout)
        encoded = tower.encode(embedded, layout, kernel_options("auto"))
        squares = encoded.reshape(1, 30, -1)
        return (values, embedded, encoded), (squares, tower.projector(squares))

    both = (
        np.concatenate([getattr(x, name) for x in images])[None] for name in ("pixels", "places")
    )
    by_patch, by_token = stages(model.vision, *both)
    for name, x in zip(("pixel_values", "patch_embed", "encoder_out"), by_patch, strict=True):
        got = np.concatenate(list(map(in_reading_order, np.split(x[0], [24]), images)))
        want = expected[name].reshape(120, -1)
        assert relative_error(got, want) <= (1e-6 if name == "pixel_values" else 3e-4), name
    for name, x in zip(("tower_out", "image_embeds"), by_token, strict=True):
        assert relative_error(x[0], expected[name].reshape(30, -1)) <= 3e-4, name


def test_logits_loss_gradients_and_greedy_ids_are_the_references():
    model, expected = golden("k3-vision")
    ids = expected["input_ids"]
    repeats = np.ones(21, int)
    repeats[ids[0] == 94] = (6, 24)
    targets = np.repeat(ids[0], repeats)[1:]

    def loss(model):
        logits = model(ids, images=[FILES])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[0, :-1], targets)
        return losses.mean(where=targets != 94), logits

    (value, logits), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(model)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-3, rtol=0)
    assert abs(value - expected["loss"]) <= 2e-5
    assert_golden_gradients(grads, expected)
    sources = [FILES[0].read_bytes(), PIL.Image.open(FILES[1])]
    new = k3jax.generate(model, [ids[0].tolist(), [1, 2]], 12, images=[sources, []])
    assert new[0] == expected["greedy_ids"][0].tolist()


@pytest.mark.parametrize(
    ("size", "new_size", "tokens"),
    [
        ((29, 28), (29, 28), 2),
        ((640, 480), (640, 480), 414),
        ((1920, 1080), (1920, 1080), 2691),
        ((4000, 4000), (3592, 3592), 16_641),
        ((10_000, 100), (7168, 71), 768),
    ],
)
def test_k3s_sizes(size, new_size, tokens):
    assert (resized(*size, K3), np.prod(grid_of(*size, K3))) == (new_size, tokens)


@pytest.mark.parametrize(("patches", "side"), [(65_536, 512), (64, 512), (1000, 40), (1, 512)])
def test_any_image_fits_one_of_a_few_lengths(patches, side):
    config = dataclasses.replace(K3, image_patch_limit=patches, image_side_limit=side)
    sides = np.unique(np.r_[1:60, np.geomspace(60, 60_000, 150).astype(int) // 14 * 14 + 13])
    largest = max(np.prod(grid_of(w, h, config)) for w in sides.tolist() for h in sides.tolist())
    assert largest <= most_tokens(config) == vision.padded_lengths(config)[-1]
    assert len(vision.padded_lengths(config)) <= 10


def test_the_largest_image_needs_no_matrix_of_all_its_patches():
    length, tower = most_tokens(K3), jax.eval_shape(lambda: k3jax.create_model(K3)).vision
    arrays = (
        jax.ShapeDtypeStruct((1, length, n), kind) for n, kind in [(2352, "uint8"), (4, "int32")]
    )
    program = vision.encode_image.lower(tower, K3, vision.Patches(*arrays)).compile()
    assert program.memory_analysis().temp_size_in_bytes < (4 * length) ** 2 / 8


RGB = np.kron(np.random.default_rng(0).integers(0, 256, (2, 3, 3)), np.ones((16, 16, 1))).astype(
    np.uint8
)
GREY = RGB[..., :1].repeat(3, -1)
BOARD = np.where(np.add.outer(np.arange(32) // 8, np.arange(48) // 8) % 2, 180, 255)[..., None]
CUT_OUT = np.where((RGB[0, 0] == RGB).all(-1, keepdims=True), BOARD, RGB)


def saved(image, kind, **options):
    file = io.BytesIO()
    (PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, kind, **options
    )
    return file.getvalue()


def photographs():
    palette, sideways = PIL.Image.fromarray(RGB).quantize(), PIL.Image.Exif()
    sideways[0x0112] = 6  # To be turned a quarter clockwise.
    jpeg, clear = {"quality": 100, "subsampling": 0}, {"transparency": palette.getpixel((0, 0))}
    alpha = 255 * (RGB[0, 0] != RGB).any(-1, keepdims=True)
    others = {"save_all": True, "append_images": [PIL.Image.fromarray(255 - RGB)]}
    return {
        "sideways JPEG": (saved(np.rot90(RGB), "JPEG", exif=sideways, **jpeg), RGB),
        "PNG with broken tags": (saved(RGB, "PNG", exif=b"Exif\0\0nonsense"), RGB),
        "CMYK JPEG": (saved(PIL.Image.fromarray(RGB).convert("CMYK"), "JPEG", **jpeg), RGB),
        "grey JPEG": (saved(GREY[..., 0], "JPEG", **jpeg), GREY),
        "16-bit PNG": (saved(GREY[..., 0].astype(np.uint16) * 257, "PNG"), GREY),
        "palette PNG": (saved(palette, "PNG"), RGB),
        "palette PNG with a clear colour": (saved(palette, "PNG", **clear), CUT_OUT),
        "clear WebP": (saved(np.uint8(np.dstack([RGB, alpha])), "WEBP", lossless=True), CUT_OUT),
        "animated GIF": (saved(palette, "GIF", **others), RGB),
        "wrapped data URL": (
            "data:image/png;base64," + base64.encodebytes(saved(RGB, "PNG")).decode(),
            RGB,
        ),
    }


@pytest.mark.parametrize("name", photographs())
def test_a_photograph_gives_the_pixels_that_one_sees(name):
    source, seen = photographs()[name]
    got, want = preprocess(source, K3), preprocess(saved(np.uint8(seen), "PNG"), K3)
    assert got.size == (48, 32)
    np.testing.assert_allclose(got.pixels, want.pixels.astype(int), atol=3 * ("JPEG" in name))


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_as_pillow_has_it(orientation):
    tags = PIL.Image.Exif()
    tags[0x0112] = orientation
    file = saved(RGB, "PNG", exif=tags)
    wanted = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file)))
    np.testing.assert_array_equal(decode_image(file), wanted)


def png_of_size(side):
    """Its header alone is true."""
    data = bytearray(saved(RGB, "PNG"))
    data[16:24] = 2 * side.to_bytes(4)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (saved(RGB, "BMP"), "not a whole PNG, JPEG, WebP or GIF"),
        (b"", "not a whole PNG"),
        (saved(RGB, "JPEG")[:-40], "cut short"),
        (saved(RGB, "PNG")[:80], "cut short"),
        (png_of_size(12_000), "more than 134,217,728 pixels"),
        (png_of_size(100_000), "more than 134,217,728 pixels"),
        (saved(PIL.Image.new("1", (70_000, 1)), "PNG"), "65,535 on a side"),
        ("https://example.invalid/a.png", "never fetches"),
        ("data:image/png;base64,@@@@", "not base64"),
        ("no/such.png", "no/such.png cannot be read"),
        (np.zeros((4, 4)), "must be a path"),
    ],
    ids=lambda x: x[:12] if isinstance(x, str) else "",
)
def test_what_is_no_image_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        preprocess(source, K3)


def test_images_and_placeholders_must_agree():
    model, _ = golden("k3-vision")
    for images, message in [
        ([FILES], "1 image placeholder"),
        (FILES[:1], "must be a list"),
        ([], "for each of the 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            model([[1, 94, 2]], images=images)
    with pytest.raises(ValueError, match="no vision tower"):
        golden("k3-text")[0]([[1, 2]], images=[FILES[:1]])


def test_a_script_with_no_image_needs_no_pillow():
    script = f"""
import sys, jax, k3jax
sys.modules["PIL"] = None
model = k3jax.load({str(GOLDEN / "k3-vision")!r})
assert "vision_part" not in jax.jit(lambda m: m([[1, 2]])).lower(model).as_text(debug_info=True)
model([[94, 2]], images=[[{str(FILES[0])!r}]])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "from the extra `images`" in result.stderr.splitlines()[-1]
