"""Reads IREE's bytecode, and translates it into a plan. Nothing here needs IREE."""
