"""OpenAI-compatible routes over one Model. Only `app` and `running` need the server extra."""
