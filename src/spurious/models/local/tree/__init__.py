"""The fast path: transcripts and a prefix tree of their questions, packed into one forward pass.

A node is a token of the tree. It reads its transcript's cached state and its own ancestors, and nothing else.
"""
