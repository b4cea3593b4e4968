from steplens.ingest.assemble import require_rules_used as require_rules_used  # FORWARD  # noqa: RUF100, E501  # fmt: skip  # isort: skip
