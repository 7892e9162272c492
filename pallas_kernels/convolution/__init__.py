"""The short causal convolution in front of KDA."""
