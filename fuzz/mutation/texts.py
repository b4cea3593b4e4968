"""Changes the values in JSON, and the words in any other text."""

import json
import re

from fuzz.mutation.values import RandomValues

_TOKEN = re.compile(r'"[^"\n]*"|-?\d+(?:\.\d+)?|\w+|\S')


def json_values(data: bytes, values: RandomValues) -> bytes | None:
    if not data.lstrip().startswith((b"{", b"[")):
        return None
    try:
        return json.dumps(values.tree(json.loads(data))).encode()
    except (ValueError, RecursionError):
        return None


def json_lines(data: bytes, values: RandomValues) -> bytes | None:
    if not data.startswith(b"{"):
        return None
    try:
        lines = values.tree([json.loads(line) for line in data.splitlines()])
        return "".join(f"{json.dumps(line)}\n" for line in lines).encode()
    except (ValueError, RecursionError, TypeError):
        return None


def tokens(data: bytes, values: RandomValues) -> bytes | None:
    text = data.decode(errors="replace")
    rng = values.rng
    if not re.sub(r"\s", "", text[:40]).isprintable() or not (found := [*_TOKEN.finditer(text)]):
        return None
    token = rng.choice(found)
    donor = rng.choice(found)
    old = token[0]
    if old.startswith('"'):
        new = json.dumps(values.value(old.strip('"')))
    elif re.fullmatch(r"-?[0-9.]{1,99}", old) and old != ".":
        new = json.dumps(values.value(float(old) if "." in old else int(old)))
    else:
        new = values.text(old)
    new = new.replace("NaN", "nan").replace("Infinity", "inf")
    stretch = text[donor.start() : donor.end() + rng.randint(0, 60)]
    new = rng.choice([new, new, new, "", donor[0], old + stretch])
    return (text[: token.start()] + new + text[token.end() :]).encode()
