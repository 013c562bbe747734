"""Task heads on any Hugging Face encoder: classification, named entities and extractive question answering."""
