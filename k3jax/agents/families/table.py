"""Write a script that answers a question about a CSV file. It is checked on other tables."""

import csv
import io
import random
from collections.abc import Callable

from k3jax.agents.families.cases import Case, verifier
from k3jax.agents.tasks import Task

CITIES = ("Oslo", "Lima", "Accra", "Hanoi", "Perth", "Quito", "Paris, Texas")
HELD_OUT_CITIES = ("Cairo", "Kyoto", "Porto", "Tunis", "Delhi", "Sofia", "London, Ontario")
QUESTIONS: dict[str, Callable[[list[int]], int]] = {
    "the sum of `{column}`": sum,
    "the largest `{column}`": max,
    "the smallest `{column}`": min,
    "the largest `{column}` less the smallest": lambda values: max(values) - min(values),
    "the sum of the even values of `{column}`": lambda values: sum(x for x in values if x % 2 == 0),
}


def generate(draws: random.Random, held_out: bool) -> Task:
    cities = HELD_OUT_CITIES if held_out else CITIES
    city, column = draws.choice(cities), draws.choice(["price", "weight", "stock"])
    question = draws.choice(list(QUESTIONS))

    def case() -> Case:
        names = [city] * 3 + [*cities, *draws.choices(cities, k=draws.randint(0, 12))]
        rows = [[x, *(draws.randint(-99, 999) for _ in range(3))] for x in names]
        draws.shuffle(rows)
        header, text = ["city", "price", "weight", "stock"], io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([header, *rows])
        values = [int(str(row[header.index(column)])) for row in rows if row[0] == city]
        return Case(text.getvalue(), str(QUESTIONS[question](values)))

    example = case()
    return Task(
        name="table",
        domain="table",
        objective=(
            "Write report.py, which reads a table like example.csv from its standard input, and "
            f"prints {question.format(column=column)} over the rows whose city is `{city}`."
        ),
        constraints=("Print the number and nothing else.", "Use only Python's standard library."),
        files={"example.csv": example.stdin.encode()},
        public=verifier("python3 report.py", [example], is_public=True),
        hidden=verifier("python3 report.py", [case() for _ in range(5)], is_public=False),
    )
