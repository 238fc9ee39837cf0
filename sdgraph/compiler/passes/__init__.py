"""The passes that lower a program to primitives. Each gives a new program."""
