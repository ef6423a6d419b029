"""What users read about a run: the closing summary, and one offline HTML page."""
