"""The time and the memory that a program would take, read from its trace with no compiler."""
