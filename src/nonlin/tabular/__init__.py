"""Reading tables from files: readers, header detection and type inference."""
