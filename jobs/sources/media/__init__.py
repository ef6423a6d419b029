"""Media files as rows: in a folder, with what describes them, or in WebDataset shards."""
