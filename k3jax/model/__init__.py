"""Kimi K3 and Kimi Linear: one model, told apart by the switches in its config."""
