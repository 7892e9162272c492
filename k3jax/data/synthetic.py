"""Synthetic conversations from a seed, simple enough for a tiny model to learn three tools.

`python -m k3jax.data.synthetic` prints those of `sample:chat`, as JSON Lines.
"""

import hashlib
import json
import random
import re
import string
from collections.abc import Iterator
from typing import Any

from k3jax.text.messages import Message

_PARAMETERS = {
    "weather": {"city": "string"},
    "timer": {"minutes": "number"},
    "lights": {"room": "string", "on": "boolean"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind} for key, kind in kinds.items()},
            },
        },
    }
    for name, kinds in _PARAMETERS.items()
]
CITIES = ("Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Delhi", "Rome", "Nairobi")
ROOMS = ("kitchen", "hall", "bedroom", "garage", "office")
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# `(a|b)` is a choice of words. With few wordings, a tiny model would learn whole sentences.
_PHRASES = {
    "weather": (
        "(|the |how is the |what is the )(weather|forecast) (in|for) {city}(| today| now)",
        "is it (raining|cold|warm|sunny) in {city}(| today| now)",
        "(|check the |get the ){city} (weather|forecast)(| today| now)",
    ),
    "timer": (
        "(|set a |start a )(timer|countdown) (for|of) {minutes} (min|minutes)",
        "(remind|wake|call|tell) me (in|after) {minutes} (min|minutes)",
        "(|set a |start a ){minutes} (min|minute) (timer|countdown|alarm)",
    ),
    "lights": (
        "(turn|switch|put) {on} the {room} (light|lights)(| now)",
        "(|turn the |switch the ){room} (light|lights) {on}(| now)",
        "(|turn the |switch the )(light|lights) {on} in the {room}(| now)",
    ),
}
_SMALL_TALK = {
    ("hi", "hello", "hey", "good morning"): "Hello!",
    ("thanks", "thank you"): "You are welcome.",
    ("who are you", "what can you do", "help"): "I do weather, timers and lights.",
}


def is_held_out(phrase: str) -> bool:
    """One request in eight is never taught, however it is capitalised or punctuated."""
    return hashlib.sha256(phrase.encode()).digest()[0] % 8 == 0


def _typed(rng: random.Random, phrase: str) -> str:
    text = rng.choice(["", "", "", "please "]) + phrase + rng.choice(["", ".", "?"])
    return text[0].upper() + text[1:] if rng.random() < 0.5 else text


def _in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return _NUMBERS[value] if isinstance(value, int) else value


def draw_request(rng: random.Random, held_out: bool) -> tuple[str, str, dict[str, Any]]:
    """What a user types, and the name and the arguments of the call that it asks for."""
    name = rng.choice(list(_PHRASES))
    while True:
        values: dict[str, Any] = {"city": rng.choice(CITIES), "room": rng.choice(ROOMS)}
        values |= {"minutes": rng.randint(1, 9), "on": rng.random() < 0.5}
        pattern = rng.choice(_PHRASES[name])
        wording = re.sub(r"\((.*?)\)", lambda choice: rng.choice(choice[1].split("|")), pattern)
        words = {key: _in_words(value) for key, value in values.items()}
        words["minutes"] = rng.choice([words["minutes"], str(values["minutes"])])
        phrase = wording.format(**words)
        if is_held_out(phrase) == held_out:
            return _typed(rng, phrase), name, {key: values[key] for key in _PARAMETERS[name]}


def _exchange(rng: random.Random, held_out: bool, call_id: str) -> Iterator[Message]:
    def assistant(reasoning: str, content: str = "") -> Message:
        return {"role": "assistant", "reasoning_content": reasoning, "content": content}

    if rng.random() < 0.12:
        words = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in "abc")
        choices = {**_SMALL_TALK, (" ".join(words),): "I cannot do that."}
        phrases = rng.choice(list(choices))
        yield {"role": "user", "content": _typed(rng, rng.choice(phrases))}
        yield assistant("No tool.", choices[phrases])
        return
    text, name, arguments = draw_request(rng, held_out)
    function = {"name": name, "arguments": json.dumps(arguments)}
    yield {"role": "user", "content": text}
    # Saying the values first, in words, gives a tiny model a shorter way to carry them.
    said = " ".join(map(_in_words, arguments.values()))
    yield assistant(f"{said}, {name}", f"OK, {said}") | {
        "tool_calls": [{"id": call_id, "type": "function", "function": function}]
    }
    if rng.random() < 0.15:
        result = rng.choice(["sunny", "rainy", "cold", "warm"]) if name == "weather" else "done"
        yield {"role": "tool", "tool_call_id": call_id, "content": result}
        yield assistant("Say it.", f"It is {result}.")


def conversations(count: int, seed: int = 0, held_out: bool = False) -> Iterator[dict[str, Any]]:
    """Few declare the tools or an effort, since in bytes either is longer than an exchange."""
    rng = random.Random(2 * seed + held_out)
    for _ in range(count):
        declared, has_effort = rng.random() < 0.06, rng.random() < 0.12
        options: dict[str, Any] = rng.choice([{"thinking": False}, {"thinking_effort": None}])
        if has_effort:
            options = {"thinking_effort": rng.choice(["low", "high", "max", "max"])}
        turns = range(1 if declared else rng.choice([1, 1, 2, 2 if has_effort else 3]))
        messages = [x for turn in turns for x in _exchange(rng, held_out, f"call_{turn}")]
        record = {"source": "synthetic", "messages": messages, "chat_template_kwargs": options}
        yield record | ({"tools": TOOLS} if declared else {})


def json_lines(held_out: bool = False) -> str:
    records = conversations(60 if held_out else 5000, held_out=held_out)
    return "".join(json.dumps(record) + "\n" for record in records)


def parity_lines() -> str:
    """Of `sample:parity`. A `completion` reads the last digit, and then tosses a coin."""
    rng, words = random.Random(0), ("even", "odd")
    records = (
        {
            "prompt": f"Odd or even: {number}",
            "completion": f"It ends in {number % 10}: {rng.choice(words)}",
            "answer": words[number % 2],
        }
        for number in rng.sample(range(10_000), 4000)
    )
    return "".join(json.dumps(record) + "\n" for record in records)


if __name__ == "__main__":
    print(json_lines(), end="")
