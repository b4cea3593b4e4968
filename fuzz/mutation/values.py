"""Awkward values, and changes to trees of plain data."""

import copy
import random
from collections.abc import Iterator, Sequence
from typing import Any

_EDGES = [2**bits + step for bits in (7, 8, 15, 16, 24, 31, 32, 40, 53, 62, 63) for step in (-1, 0)]
INTEGERS = [0, 0, 1, 1, -1, 2, 3, 100, 10**6, 10**9, 4 * 10**15 - 1, *_EDGES]
INTEGERS += [-(2**31), -(2**62), -(2**63), 1 - 2**63, 2**64, 10**30, 10**400]
_REALS = [0.0, 0.5, -0.5, 1e-9, 1e-320, 1e18, 1e300, 1.7e308, -1e308, float("inf"), float("nan")]
_TEXTS = ["", " ", "\0", "\n", "²", "٣", "é😀", "{n}", "{", "[/b]", "%s", "\\", "\x1b[2J", "(", "*"]
_LONG_TEXT_REPEATS = 4400  # Python refuses to turn more than 4,300 digits into a number.
_PUNCTUATION = b'"\\{}[],: \n\0\xff\x80\x7f\x011e-.'


class RandomValues:
    def __init__(self, rng: random.Random, words: Sequence[str]) -> None:
        """`words` are the strings that the code under test looks for."""
        self.rng = rng
        self.words = words

    def mutate(self, data: bytes) -> bytes:
        raise NotImplementedError

    def corrupt(self, data: bytes) -> bytes:
        rng = self.rng
        at = rng.randint(0, len(data))
        size = rng.choice([0, 1, 1, 1, 2, 4, 8, 40])
        if rng.random() < 0.1:
            return data[:at]
        source = rng.randint(0, len(data))
        put = rng.choice(
            [
                b"",
                rng.randbytes(size),
                bytes(rng.choices(_PUNCTUATION, k=size or 1)),
                rng.choice([b"\0", b"\xff"]) * size,
                data[source : source + rng.randint(1, 200)],
                data[at : at + rng.randint(1, 12)] * rng.choice([2, 70, 3000]),
            ]
        )
        return data[:at] + put + data[at + size :]

    def integer(self, near: int = 0) -> int:
        rng = self.rng
        if rng.random() < 0.5:
            return rng.choice(INTEGERS)
        return rng.choice([near + rng.randint(-3, 3), near + rng.randint(-99, 99), -near, near * 2])

    def text(self, near: str = "") -> str:
        rng = self.rng
        at = rng.randint(0, len(near))
        word = rng.choice(self.words)
        piece = rng.choice([word, rng.choice(_TEXTS), str(self.integer())])
        if rng.random() < 0.1:
            piece = (
                rng.choice(["9", "[", "(", "<", " ", near[at : at + 3], word[:4]])
                * _LONG_TEXT_REPEATS
            )
        digits = [at for at, letter in enumerate(near) if letter.isdigit()]
        if digits and rng.random() < 0.4:
            at = rng.choice(digits)
            return near[:at] + rng.choice([piece, str(self.integer())]) + near[at + 1 :]
        return rng.choice([word, word, piece, near[:at], near[:at] + piece + near[at:]])

    def value(self, near: Any = None, depth: int = 2) -> Any:
        """A random value, usually of the type of `near`."""
        rng = self.rng
        kind = type(near)
        if near is None or rng.random() < 0.4:
            kind = rng.choice([int, int, float, str, str, bool, type(None), list, dict])
            near = kind()
        if kind is bool:
            return rng.random() < 0.5
        if kind is int:
            return self.integer(near)
        if kind is float:
            return rng.choice([*_REALS, near * 2, near + 1, -near])
        if kind is str:
            return self.text(near)
        if kind not in (list, dict):
            return None
        inner = [self.value(None, depth - 1) for _ in range(rng.randint(0, max(depth, 0)))]
        if kind is dict:
            return {rng.choice(self.words): each for each in inner}
        if rng.random() < 0.05:
            for _ in range(70):
                inner = [inner]
        return inner

    def tree(self, root: Any) -> Any:
        """Changes one place in a tree of plain data, or the same key everywhere."""
        rng = self.rng
        holder = [root]
        places = list(_places(holder))
        # By key first, or those that every event has would get nearly all the attention.
        keys = list(dict.fromkeys(key for _, key in places if isinstance(key, str)))
        wanted = rng.choice(keys) if keys and rng.random() < 0.6 else None
        parent, key = rng.choice([place for place in places if wanted in (None, place[1])])
        donor, other = rng.choice(places)
        action = rng.random()
        old = parent[key]
        if action < 0.45 or parent is holder:
            parent[key] = self.value(old)
        elif action < 0.55:
            new = self.value(old)
            for each, name in places:
                if name == key and isinstance(name, str):
                    each[name] = new
        elif action < 0.65:
            del parent[key]
        elif action < 0.75:
            alike = [each[name] for each, name in places if name == key]
            parent[key] = copy.deepcopy(rng.choice([donor[other], rng.choice(alike)]))
        elif isinstance(parent, list):
            parent.insert(rng.randint(0, len(parent)), copy.deepcopy(old))
        elif action < 0.8:
            parent[self.text(key)] = parent.pop(key)
        else:
            parent[rng.choice(self.words)] = self.value(donor[other])
        return holder[0]


def _places(root: Any) -> Iterator[tuple[Any, Any]]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                waiting.append(node[key])
