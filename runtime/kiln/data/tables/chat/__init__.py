"""Reads conversations and preferences from any table: OpenAI messages, ShareGPT, Alpaca, or prompts and answers."""
