"""What the machine offers: its cores and memory, the user's folders, and files that are read and written safely."""
