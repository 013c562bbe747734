"""The recipe's `eval:` section."""

from megatron_ara.config.base import Count, Section


class Evaluation(Section):
    held_out_bytes: Count = 100_000  # of each language, for the before-and-after table
