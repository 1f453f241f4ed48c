"""What `report`, `merge` and `diff` need besides the analysis: files, worker processes and rendering."""
