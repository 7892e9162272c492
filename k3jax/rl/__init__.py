"""Reinforcement learning for agents: rollouts, rewards, the loss and the loop."""
