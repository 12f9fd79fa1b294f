"""A table of the manual whose rows a test checks, and its script writes."""

import tempfile
from pathlib import Path


class Table:
    def __init__(self, page, header):
        self.page, self.header = page, header

    def parts(self):
        """The page before the rows of the table, those rows, and the page after them."""
        before, _, rest = self.page.read_text("utf-8").partition(self.header)
        rows, _, after = rest.partition("\n\n")
        return before + self.header, [f"{line}\n" for line in rows.splitlines()], f"\n{after}"

    def write(self, row, entries):
        """`row` takes an entry and a scratch folder."""
        top, _, bottom = self.parts()
        with tempfile.TemporaryDirectory() as scratch:
            self.page.write_text("".join([top, *(row(entry, Path(scratch)) for entry in entries), bottom]), "utf-8")
