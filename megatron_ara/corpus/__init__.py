"""Raw text: readers, normalisation, filters and deduplication."""
