"""Reading and checking a job: its tables, its hardware and its layout."""
