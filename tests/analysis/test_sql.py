import pytest

from steplens.store.frames import TABLE_NAMES


def test_queries(training_file, cli):
    def rows(query, *more):
        return cli("sql", training_file, query, "--json", *more).json["rows"]

    total = "select sum(duration_ns) total from events where kind = 'collective';"
    assert rows(total) == [{"total": 60_000}]
    assert rows(total, "--steps", 2) == [{"total": 20_000}]
    assert {row["name"] for row in rows("show tables")} == set(TABLE_NAMES)
    assert rows("select distinct json->>'device' d from args where json like '%device%'") == [
        {"d": "0"}
    ]
    assert "start_ns" in str(rows("describe events"))
    assert rows("explain select 1")


def test_every_type_is_strict_json_and_prints(training_file, cli):
    query = (
        "select 'nan'::double a, 1.5 a, [1, 2] l, {'k': 1::hugeint} s, interval 1 day i, null n, "
        "date '2026-01-02' d, 'x'::blob b, [interval 1 day] li, 2::hugeint ** 1 p, map {1: 2} m"
    )
    (row,) = cli("sql", training_file, query, "--json").json["rows"]
    assert list(row.values())[:7] == [None, 1.5, [1, 2], {"k": 1}, "1 day", None, "2026-01-02"]
    assert (
        cli("sql", training_file, query).code == cli("sql", training_file, query, "--csv").code == 0
    )


@pytest.mark.parametrize(
    "query",
    [
        "copy (select 1) to 'out.csv'",
        "explain analyze copy (select 1) to 'out.csv'",
        "select 1; copy (select 1) to 'out.csv'",
        "export database 'out'",
        "attach 'out.db'",
        "install json",
        "load 'out'",
        "set enable_external_access = true",
        "explain analyze set enable_external_access = true",
        "create table t as select 1",
        "select * from read_text('traces/rank0.json')",
        "select * from 'traces/rank0.json'",
        "select * from glob('*')",
        "",
    ],
)
def test_it_only_reads_the_run(training_file, tmp_path, cli, monkeypatch, query):
    monkeypatch.chdir(tmp_path)
    assert cli("sql", training_file, query).refusal
    assert [path.name for path in tmp_path.iterdir()] == ["traces"]


def test_table_functions_that_write_are_stopped_too(training_file, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (
        "enable_logging(storage = 'file', storage_path = 'logs')",
        "enable_profiling(format = 'json', save_location = 'out.json')",
    ):
        cli("sql", training_file, f"select * from {call}")
        assert [path.name for path in tmp_path.iterdir()] == ["traces"]


@pytest.mark.parametrize(
    "query", ["select nme from events", "selec 1", "select name::int from events"]
)
def test_a_bad_query_gets_one_line(training_file, cli, query):
    assert "the query failed" in cli("sql", training_file, query).refusal
