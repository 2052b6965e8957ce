"""Tokenizers, chat templates, chats and tasks, as `transformers` reads them. No runtime is here."""
