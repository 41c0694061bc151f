"""Statistics, as pure functions of arrays."""

MIN_SOURCES_PER_CLASS = 3  # under each label, for any claim about new sources
