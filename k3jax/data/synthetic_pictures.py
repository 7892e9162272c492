"""Synthetic pictures from a seed, with questions about them that a tiny model can learn to answer.

Each shows one shape of one colour, somewhere on a noisy background.
"""

import base64
import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from k3jax.extras import import_extra

COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 80, 230),
    "yellow": (235, 220, 50),
    "purple": (170, 60, 200),
    "white": (240, 240, 240),
}
SHAPES = ("disc", "ring", "bar", "pole")
CORNERS = ("top left", "top right", "bottom left", "bottom right")
QUESTIONS = {
    "colour": "What colour is it?",
    "shape": "What shape is it?",
    "corner": "Where is it?",
}


class Picture(NamedTuple):
    url: str  # A data URL.
    answers: dict[str, str]  # By the keys of `QUESTIONS`.


def draw_picture(rng: np.random.Generator) -> Picture:
    width, height = rng.integers(48, 57, size=2)
    colour, shape, corner = (str(rng.choice(list(x))) for x in (COLOURS, SHAPES, CORNERS))
    radius, (y, x) = rng.uniform(8, 11), np.indices((height, width))
    y = y - height * (0.25 if "top" in corner else 0.75) + rng.uniform(-2, 2)
    x = x - width * (0.25 if "left" in corner else 0.75) + rng.uniform(-2, 2)
    distance = np.hypot(x, y) / radius
    is_inside = {
        "disc": distance < 1,
        "ring": (distance < 1) & (distance > 0.65),
        "bar": (abs(x) < radius) & (abs(y) < radius / 3),
        "pole": (abs(y) < radius) & (abs(x) < radius / 3),
    }[shape]
    pixels = np.where(is_inside[..., None], COLOURS[colour], rng.integers(20, 60, size=3))
    pixels = np.clip(pixels + rng.normal(0, 6, pixels.shape), 0, 255).astype(np.uint8)
    file = io.BytesIO()
    import_extra("PIL.Image", "images").fromarray(pixels).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return Picture(url, {"colour": colour, "shape": shape, "corner": corner})


def question_about(url: str, question: str) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return {"role": "user", "content": parts}


def conversations(count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Each asks one question about a picture of its own."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        picture, topic = draw_picture(rng), str(rng.choice(list(QUESTIONS)))
        answer = {"role": "assistant", "content": picture.answers[topic]}
        messages = [question_about(picture.url, QUESTIONS[topic]), answer]
        yield {"messages": messages}


def json_lines() -> str:
    return "".join(json.dumps(record) + "\n" for record in conversations(6000))
