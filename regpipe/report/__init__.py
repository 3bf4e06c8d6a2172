"""Pages that show a result: single HTML files that need no network."""
