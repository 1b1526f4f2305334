"""Convert the records of an older format to the current one. See docs/migrations.md."""

from collections.abc import Callable

from upweight.storage.migrations import data, ensemble, forecast, linear, pipeline, steps
from upweight.storage.migrations.renames import CLASS_NAMES, FIELD_NAMES
from upweight.storage.records import Document


def _apply_renames(document: Document) -> None:
    for record in document.find():
        record.rename_fields(**FIELD_NAMES.get(record.name, {}))
        record.name = CLASS_NAMES.get(record.name, record.name)


# The functions that produce each format from the previous one, in order.
_MIGRATIONS: dict[int, list[Callable[[Document], None]]] = {
    2: [
        _apply_renames,
        data.migrate_to_format_2,
        steps.migrate_to_format_2,
        linear.migrate_to_format_2,
        ensemble.migrate_to_format_2,
        forecast.migrate_to_format_2,
        pipeline.migrate_to_format_2,
    ],
}


def migrate_document(document: Document, source_format: int) -> None:
    """Convert `document` in place from `source_format` to the current format.

    Raises
    ------
    ValueError
        If a record lacks a field that a migration reads.
    """
    for target_format, migrations in _MIGRATIONS.items():
        if target_format > source_format:
            for migrate in migrations:
                migrate(document)
