"""Chat templates: conversations in, token ids out."""
