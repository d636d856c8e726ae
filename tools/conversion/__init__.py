"""The parts of convert_data.py, in the order in which a row meets them.

sources.py    finds the files that make a split, and takes a slice of it
readers.py    reads the rows of one file
layouts.py    reads a row in a common layout as a prompt with its answers
columns.py    rewrites a row in any other layout into a common one, and messages.py does so for its chats
tokens.py     gives a prompt and its answers their token ids, and templates.py asks the chat template for them

request.py answers a script, and by_hand.py a user's command. docs/data.md describes both.
"""
