"""Serves a run of `tiny_vision`, and asks it about new synthetic pictures through `openai`."""

import argparse
from typing import Any

import numpy as np

from benchmarks.serving.servers import started
from k3jax.checking.report import markdown_table
from k3jax.data.synthetic_pictures import QUESTIONS, draw_picture, question_about


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", default="runs/tiny_vision")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    rng = np.random.default_rng(1)  # The training pictures are of seed 0.
    pictures = [draw_picture(rng) for _ in range(options.count)]
    with started(f"--model={options.run}", "--name=model", "--slots=1") as server:
        client = server.wait().client()

        def accuracy(topic: str, shift: int) -> str:
            """Each question is scored against the picture `shift` places before the one shown."""
            right = 0
            for number, picture in enumerate(pictures):
                messages: Any = [question_about(picture.url, QUESTIONS[topic])]
                reply = client.chat.completions.create(
                    model="model", messages=messages, temperature=0, max_tokens=32
                )
                right += reply.choices[0].message.content == pictures[number - shift].answers[topic]
            return f"{right / len(pictures):.1%}"

        rows = [
            {
                "Question": question,
                "Right": accuracy(topic, 0),
                "With the pictures shuffled": accuracy(topic, 1),
                "Chance": f"{1 / len({x.answers[topic] for x in pictures}):.1%}",
            }
            for topic, question in QUESTIONS.items()
        ]
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
