"""Integration with the Hugging Face libraries: loading, saving and quantizing transformers models, and peft."""
