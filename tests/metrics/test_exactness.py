"""Threads, signals, collections, forks and deaths. Each script is a real process."""

import struct

import pytest

TOTALS = """
def totals():
    found = metrics.snapshot()
    return [sum(found["c"].values()), sum(each.num for each in found["s"].values())]
c, s = metrics.Counter("c", "", "l"), metrics.Sampler("s", metrics.Buckets([1]), "", "l")
def record(label="a"):
    c.get_cell(label).increase_by(1)
    s.get_cell(label).add(0.5)
def fork(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid
""".replace("\n", "\n        ")


def test_threads_signals_and_collections_while_it_is_read(either):
    *found, calls, own = either(f"""{TOTALS}
        import gc, itertools, signal, threading
        calls = itertools.count()
        def counted(*_):
            record(str(next(calls) % 200))
        def work():
            for _ in range(5000):
                counted()
        sys.setswitchinterval(1e-6)
        signal.signal(signal.SIGALRM, counted)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        gc.callbacks.append(counted)
        gc.set_threshold(1)
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        seen = [totals()[0] for _ in range(3)]
        metrics.render()
        for thread in threads:
            thread.join()
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.callbacks.clear()
        assert seen == sorted(seen)
        own = sum(c.get_cell(str(n)).value() for n in range(200))
        print(json.dumps([*totals(), next(calls), own]))
    """)
    assert calls > 21_000 and [*found, own] == [calls] * 3


def test_a_forked_child_keeps_its_view_and_adds_only_its_own(either):
    assert either(f"""{TOTALS}
        def work():
            for _ in range(20_000):
                record()
        def child():
            work()
            assert c.get_cell("a").value() == 20_001
            os.waitpid(fork(work), 0)
        record()
        children = [fork(child) for _ in range(3)]
        work()
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
        print(json.dumps([*totals(), c.get_cell("a").value()]))
    """) == [140_001, 140_001, 20_001]


@pytest.mark.slow
def test_5000_short_lived_workers_leave_no_pile(python, tmp_path):
    found = python(f"""{TOTALS}
        def used():
            files = [entry.stat() for entry in os.scandir(os.environ["STEPLENS_METRICS_DIR"])]
            return [len(files), sum(file.st_blocks for file in files)]
        record()
        for number in range(5000):
            os.waitpid(fork(record), 0)
            if number == 10:
                early = used()
        print(json.dumps([totals(), early, used()]))
    """)
    assert found[0] == [5001, 5001] and found[1] == found[2] and found[1][0] == 2


def test_a_label_that_is_new_in_each_worker_does_not_grow_forever(python):
    assert python("""
        c = metrics.Counter("c", "", "pid", max_cells=5)
        for _ in range(30):
            if not (pid := os.fork()):
                c.get_cell(str(os.getpid())).increase_by(1)
                os._exit(0)
            os.waitpid(pid, 0)
        found = metrics.snapshot()
        lost = found["steplens_metrics_lost_total"]["labels",]
        print(json.dumps([sorted(found["c"].values()), lost]))
    """) == [[1, 1, 1, 1, 1, 25], 25]


def test_a_killed_worker_keeps_all_that_it_had_counted(either):
    assert either(f"""{TOTALS}
        def die():
            for number in range(100):
                record(str(number))
            metrics.FloatGauge("g", "").get_cell().set(2.5)
            os.kill(os.getpid(), 9)
        metrics.FloatGauge("g", "").get_cell().set(7)
        os.waitpid(fork(die), 0)
        print(json.dumps([*totals(), metrics.snapshot()["g"][()]]))
    """) == [100, 100, 2.5]


def test_counts_from_before_sharing_and_of_spawned_children(python):
    assert python(
        f"""{TOTALS}
        import subprocess
        record()
        folder = metrics.share()
        record()
        script = "from steplens.metrics import *;Counter('c', '', 'l').get_cell('b').increase_by(5)"
        subprocess.run([sys.executable, "-c", script], check=True)
        print(json.dumps([totals(), folder == metrics.share()]))
        """,
        folder="",
    ) == [[7, 2], True]


def test_the_default_folder_goes_once_its_job_has_gone(python):
    script = "folder = metrics.share(); print(json.dumps([str(folder), os.listdir(folder.parent)]))"
    first, _ = python(script, folder="")
    assert first.rpartition("/")[2] not in python(script, folder="")[1]


def test_damaged_files_are_counted_and_the_others_served(python, tmp_path):
    folder = tmp_path / "shared"
    python(f"{TOTALS}\n        record('a'); record('b')")
    whole = (folder / "slot0.metrics").read_bytes()
    (used,) = struct.unpack_from("Q", whole, 16)
    (folder / "slot0.metrics").rename(folder / "slot3.metrics")
    # The cut one has all but its last record, the sampler's for b.
    (folder / "slot0.metrics").write_bytes(whole[: used - 10])
    (folder / "slot1.metrics").write_bytes(b"not a slot at all")
    (folder / "slot2.metrics").mkdir()
    (folder / "slot4.metrics").touch()
    assert python(f"""{TOTALS}
        record()
        print(json.dumps([*totals(), metrics.snapshot()["steplens_metrics_unread"]["damage",]]))
    """) == [5, 4, 3]


def test_a_name_that_has_changed_its_meaning_is_counted(python):
    python("metrics.Counter('x', '').get_cell().increase_by(3)")
    python("metrics.StringGauge('x', '').get_cell().set('new')")
    assert python("""
        found = metrics.snapshot()
        print(json.dumps([found["x"][()], found["steplens_metrics_unread"]["conflict",]]))
    """) == ["new", 1]


def test_without_space_or_a_folder_it_still_counts(python, tmp_path):
    script = f"""{TOTALS}
        for number in range(200):
            record(str(number))
        print(json.dumps([*totals(), metrics.snapshot()["steplens_metrics_lost_total"]["space",]]))
    """
    (tmp_path / "file").touch()
    assert python(script, folder=tmp_path / "file" / "below") == [200, 200, 400]
    python("metrics.Counter('first', '')")
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))\n"
    *totals, lost = python(script, limited)
    assert totals == [200, 200] and 200 < lost < 400


def test_the_import_is_light(python):
    heavy = "{'numpy', 'http', 'socket', 'threading', 'dataclasses', 'inspect'}"
    assert python(f"print(json.dumps(list({heavy} & set(sys.modules))))") == []


def test_pickled_and_copied_ones_count_into_the_same_series(either):
    assert either("""
        import copy, pickle, subprocess
        counter = metrics.Counter("c", "", "l")
        cells = [counter.get_cell("a"), metrics.Sampler("s", metrics.Buckets([1]), "").get_cell()]
        cells[0].increase_by(1)
        copy.deepcopy(cells)[0].increase_by(10)
        script = "import pickle, sys; m, (c, s) = pickle.load(sys.stdin.buffer); s.add(2); "
        script += "c.increase_by(100); m.get_cell('a').increase_by(1000)"
        subprocess.run([sys.executable, "-c", script], input=pickle.dumps([counter, cells]))
        found = metrics.snapshot()
        print(json.dumps([found["c"]["a",], found["s"][()].sum, cells[0].value()]))
    """) == [1111, 2, 1]
