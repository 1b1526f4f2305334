"""Structural migrations of the time axis, roles, target, encoder and decays."""

from upweight.storage.records import Document, Record


def migrate_to_format_2(document: Document) -> None:
    """Restructure format 1 records, which already have the names in `renames`."""
    document.add_fields("CategoricalFeature", opponent=None)
    document.add_fields("FeatureEncoder", max_dense_levels=None)
    document.add_fields("Roles", exposure=None)
    document.add_fields(
        "Target",
        exposure=None,
        family=lambda r: Record("Gaussian" if r["classes"] is None else "Binomial"),
    )
