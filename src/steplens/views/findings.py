from steplens.views.summary import diagnosis_blocks as diagnosis_blocks  # FORWARD  # fmt: skip  # isort: skip
