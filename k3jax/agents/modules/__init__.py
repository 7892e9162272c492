"""A harness's modules. Each is a function that equips an `Agent`, and knows of no other."""
