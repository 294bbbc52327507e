"""Turns a file into the text that a person sees in it, and cuts that text into passages."""
