"""The names of format 1's classes and fields in format 2."""

# Old class name -> new class name.
CLASS_NAMES: dict[str, str] = {}

# Old class name -> old field name -> new field name, inherited fields included.
FIELD_NAMES: dict[str, dict[str, str]] = {}
