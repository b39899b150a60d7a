"""Reads older storage formats. Files are upgraded in memory, and are never rewritten."""

from posjax.storage.migrations.format_1 import (
    is_report_of_format_1,
    scores_as_logged,
    upgraded_config,
    upgraded_entry,
    upgraded_results,
)
from posjax.storage.migrations.networks import upgraded_weights
from posjax.storage.migrations.searches import upgraded_notes, upgraded_search

__all__ = [
    "is_report_of_format_1",
    "scores_as_logged",
    "upgraded_config",
    "upgraded_entry",
    "upgraded_notes",
    "upgraded_results",
    "upgraded_search",
    "upgraded_weights",
]
