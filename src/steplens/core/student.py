from steplens.core.student_t import t_survival as t_exceeds  # FORWARD  # fmt: skip  # isort: skip

from steplens.core.student_t import t_quantile as t_quantile  # FORWARD  # fmt: skip  # isort: skip

__all__ = ['t_exceeds']  # FORWARD  # fmt: skip
