"""An OpenAI-compatible server. `app.py` has the routes, and `completion.py` follows one request."""
