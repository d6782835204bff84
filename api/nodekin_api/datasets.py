"""A generated shop for the demo and the diagnostics. Each customer buys mostly from one department."""

import csv
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

PRODUCTS_BY_DEPARTMENT = {
    "camping": ["tent", "lantern", "sleeping bag", "stove", "compass"],
    "kitchen": ["skillet", "whisk", "kettle", "chef knife", "colander"],
    "music": ["guitar", "metronome", "drum", "microphone", "harmonica"],
    "garden": ["trowel", "hose", "rake", "planter", "pruner"],
    "cycling": ["helmet", "saddle", "tyre pump", "pannier", "chain"],
    "office": ["stapler", "desk lamp", "notebook", "binder", "pen set"],
}
STYLES = ["basic", "compact", "classic", "deluxe", "sturdy", "light", "large", "travel"]
CUSTOMER_COUNT = 600
PREFERENCE_FACTOR = 40  # the sampling weight of a customer's preferred department, relative to the others


class _Item(NamedTuple):
    id: str
    name: str
    department: str
    price: float


def write_demo_tables(directory: Path) -> dict[str, str]:
    """Writes items.csv and purchases.csv. Returns the name and department of each item, by id."""
    rng = random.Random(0)
    items = _generate_items(rng)
    _write_csv(directory / "items.csv", _Item._fields, items)
    _write_csv(directory / "purchases.csv", ("user", "item"), _generate_purchases(items, rng))
    return {item.id: f"{item.name} ({item.department})" for item in items}


def _generate_items(rng: random.Random) -> list[_Item]:
    variants = [
        (f"{style} {product}", department)
        for department, products in PRODUCTS_BY_DEPARTMENT.items()
        for product in products
        for style in STYLES
    ]
    return [
        _Item(f"item-{index}", name, department, round(rng.uniform(5, 90), 2))
        for index, (name, department) in enumerate(variants)
    ]


def _generate_purchases(items: list[_Item], rng: random.Random) -> Iterator[tuple[str, str]]:
    popularities = [rng.paretovariate(2) for _ in items]
    for customer_index in range(CUSTOMER_COUNT):
        preferred_department = rng.choice(list(PRODUCTS_BY_DEPARTMENT))
        weights = [
            popularity * (PREFERENCE_FACTOR if item.department == preferred_department else 1)
            for item, popularity in zip(items, popularities)
        ]
        for item in rng.choices(items, weights, k=rng.randint(4, 16)):
            yield f"user-{customer_index}", item.id


def _write_csv(path: Path, header: tuple[str, ...], rows: Iterable[Iterable[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
