"""One module per command. Each has `run(arguments)`, which returns the text to print.

They import torch only once the table is read, so that bad input is refused at once.
"""
