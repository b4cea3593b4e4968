from steplens.core.errors import check_counts as check_counts  # FORWARD  # fmt: skip  # isort: skip

from steplens.core.errors import check_type as check_type  # FORWARD  # fmt: skip  # isort: skip

from steplens.core.errors import check_choice as check_choice  # FORWARD  # fmt: skip  # isort: skip
