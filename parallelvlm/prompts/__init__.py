"""From a caller's arguments to a request: messages, a chat's history, and the media of a conversation."""
