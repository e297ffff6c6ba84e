"""The import machinery that puts the drop-in modules behind, or over, the libraries that they stand in for."""
