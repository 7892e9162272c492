"""LoRA adapters on their own, in the layout of Hugging Face's PEFT. See docs/checkpoints.md."""
