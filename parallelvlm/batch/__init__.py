"""`parallelvlm batch`: one question about many videos, or about each stretch of a long one."""
