"""What both kinds of remote test compare with the local result."""

import json

from tests import machine


def write_job(folder, count=4, work=400):
    """Rank 2 is slow, and the clocks differ."""

    def program(ranks):
        for rank in ranks:
            rank.op(work * (2 if rank.number == 2 else 1), args=machine.shapes([64, 8], [8, 64]))
            rank.memory(rank.steps, 512, 512 * rank.steps, 4096)
        machine.collective(ranks, 100)

    skews = [1000 * number for number in range(count)]
    return machine.write_job(folder, machine.repeated_on(count, program), skews=skews)


def answer(outcome, place):
    """The JSON, whichever way the input was named."""
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out.replace(str(place), "PLACE"))
