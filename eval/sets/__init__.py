"""Sets of questions about videos: the standard ones, a rendered one, and the user's own."""
