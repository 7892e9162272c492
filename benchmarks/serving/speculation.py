"""Times speculative decoding for one stream on the CPU, with a model that it trains first.

The model is the `tiny` preset's, with multi-token prediction. It learns passages of the sample
corpus, half of which are followed by an edited copy. One play is held out, and gives the prompts.
"""

import argparse
import functools
import json
import random
import string
from pathlib import Path

import jax

import k3jax
from k3jax.checking.report import markdown_table
from k3jax.checking.timing import median_seconds

CORPUS = Path(k3jax.__file__).parent / "data" / "corpus"
HELD_OUT, SEPARATOR = "twelfth_night.txt", "\n--- edited:\n"
PASSAGE, PROMPTS, NEW = 160, 16, 150


def passages(text: str) -> list[str]:
    return [text[start : start + PASSAGE] for start in range(0, len(text) - PASSAGE, PASSAGE)]


def with_edit(passage: str, rng: random.Random) -> str:
    """The passage, and then a copy with one word changed."""
    words = passage.split(" ")
    words[rng.randrange(len(words))] = rng.choice(words)
    return passage + SEPARATOR + " ".join(words)


def train(workdir: Path, steps: int) -> None:
    """Random letters can be predicted only by copying, which is learnt much sooner with them."""
    rng, documents = random.Random(0), []
    for path in sorted(set(CORPUS.glob("*.txt")) - {CORPUS / HELD_OUT}):
        for passage in passages(path.read_text()):
            letters = "".join(rng.choices(string.ascii_letters + " \n", k=rng.randrange(8, 64)))
            documents += [rng.choice([passage, with_edit(passage, rng)]), with_edit(letters, rng)]
    rng.shuffle(documents)
    data = workdir.with_suffix(".jsonl")
    data.parent.mkdir(parents=True, exist_ok=True)
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    config = k3jax.get_config()
    config.steps, config.model.mtp = steps, True
    config.data.update(train=str(data), batch_size=4, sequence_length=512)
    config.optimizer.update(learning_rate=6e-3, final_fraction=0.02)
    k3jax.train(config, workdir)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=Path("runs/speculation"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    train(options.workdir, options.steps)

    model, tokenizer = k3jax.load(options.workdir), k3jax.load_tokenizer(options.workdir)
    # With no prefix cache, every round computes the same.
    engines = {
        way: k3jax.Engine(model, slots=1, prefix_cache=False, speculate=way)
        for way in (None, "ngram", "mtp")
    }
    texts = random.Random(1).sample(passages((CORPUS / HELD_OUT).read_text()), PROMPTS)
    jobs = {
        "An edit, greedy": ([text + SEPARATOR for text in texts], 0.0),
        "New text, greedy": ([text[:32] for text in texts], 0.0),
        "New text, at temperature 1": ([text[:32] for text in texts], 1.0),
    }
    rows = []
    for job, (prompts, temperature) in jobs.items():
        settings = {"max_new_tokens": NEW, "temperature": temperature, "stop_ids": ()}
        requests = [
            k3jax.Request(tokenizer.encode(prompt), seed=seed, **settings)  # type: ignore[arg-type]
            for seed, prompt in enumerate(prompts)
        ]
        done = {way: engine.generate(requests) for way, engine in engines.items()}
        seconds = dict.fromkeys(engines, 0.0)
        for request in requests:  # Short turns, since the machine's speed drifts within a second.
            calls = {way: functools.partial(x.generate, [request]) for way, x in engines.items()}
            for way, median in median_seconds(calls, options.rounds).items():
                seconds[way] += median
        for way, generations in done.items():
            saved = sum(x.accepted_tokens for x in generations)
            pairs = zip(generations, done[None], strict=True)
            rows.append(
                {
                    "Job": job,
                    "Drafts": way or "none",
                    "Same ids": f"{sum(a.ids == b.ids for a, b in pairs)} of {PROMPTS}",
                    "Tokens a step": round(PROMPTS * NEW / (PROMPTS * NEW - saved), 2),
                    "Tokens/s": round(PROMPTS * NEW / seconds[way]),
                    "Speed-up": round(seconds[None] / seconds[way], 2),
                }
            )
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
