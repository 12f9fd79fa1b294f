"""An interpreter for the user's Python source.

It runs on real objects, so helpers, closures, strings and config objects need no translation. What it adds is sight:
of every branch and loop, so that they can be staged, and of every write. Each class extends the one before:
`Machine`, `Attributes`, `Calls`, `Expressions`, `Statements`, `Handlers`, `Loops`, `Generators`, `Interpreter`. A
function without usable source runs as it is; its tensor operations are still recorded, and its decisions become guards.
"""
