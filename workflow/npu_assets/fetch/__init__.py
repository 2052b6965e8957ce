"""What comes from elsewhere: Hugging Face files, HTTP downloads and Python environments."""
