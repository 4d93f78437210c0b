"""One module per library under test, imported only inside a worker process.

A task has the same name in every module that supports it. It takes ragged data as lists of arrays and
its settings as keywords, and returns a JSON-serialisable result.
"""
