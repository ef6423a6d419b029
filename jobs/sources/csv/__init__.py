"""CSV and TSV files: their separator, their header and their rows."""
