"""Generates Python programs from a seed, to compare the interpreter with CPython.

A program is a function `main(world, x)`. Its helpers note each step in a log, so the log shows the order of evaluation.
With `symbolic`, it also computes with the sizes and values of the tensor `x`, so its branches and loops get staged.
"""

import random
import sys

PRELUDE = """
import contextlib
import functools
import itertools
import math

shadowed = 100


class Oops(Exception):
    pass


class Abort(BaseException):
    pass


class World:
    def __init__(self, noting):
        self.log, self.noting, self.count = [], noting, 0

    def note(self, tag, value=None):
        if self.noting:
            self.log.append(tag)
        else:
            self.count = (self.count * 3 + tag) % 1009
        return value


class Manager:
    def __init__(self, world, tag, swallows):
        self.world, self.tag, self.swallows = world, tag, swallows

    def __enter__(self):
        return self.world.note(self.tag, self.tag)

    def __exit__(self, kind, error, traceback):
        return self.world.note(self.tag + (1 if kind is None else 2), self.swallows)


@contextlib.contextmanager
def managed(world, tag):
    try:
        yield world.note(tag, tag)
    except KeyError:
        world.note(tag + 1)
    finally:
        world.note(tag + 2)


class Box:
    def __init__(self, world, value):
        self.world, self.value = world, value

    @property
    def double(self):
        return self.world.note(1, self.value * 2)

    @double.setter
    def double(self, value):
        self.value = self.world.note(2, value // 2)

    def __getitem__(self, index):
        return self.world.note(3, self.value + index)

    def __setitem__(self, index, value):
        self.value = self.world.note(4, value - index)

    def __add__(self, other):
        self.world.note(5)
        return self.value + other if isinstance(other, int) else NotImplemented

    def __radd__(self, other):
        return self.world.note(6, self.value - (other if isinstance(other, int) else 1))

    def __iadd__(self, other):
        return self.world.note(7, NotImplemented)

    def __lt__(self, other):
        self.world.note(8)
        return self.value < other if isinstance(other, int) else NotImplemented

    def __gt__(self, other):
        return self.world.note(9, self.value > 1)

    def __contains__(self, item):
        return self.world.note(10, item % 2)

    def __call__(self, a, b=2, /, *more, c=3, **options):
        return self.world.note(11, self.value + a - b + c * len(more) + len(options))


class Crate(Box):
    def __radd__(self, other):
        return self.world.note(12, super().__radd__(other) + 1)

    def __getitem__(self, index):
        return super().__getitem__(index) + self.world.note(13, 1)

    @classmethod
    def of(cls, world, value):
        return cls(world, value + 1)


def counting(world, start, step):
    while True:
        world.note(14)
        yield start
        start += step


def evens(world, items):
    for item in items:
        if item % 2:
            world.note(15)
            continue
        yield item
        world.note(16)
    else:
        yield 0


def delegating(world, items):
    try:
        yield from items
    except Oops:
        world.note(17)
"""

NAMES = ("a", "b", "c", "d")
ERRORS = ("Oops", "KeyError", "ZeroDivisionError", "IndexError", "StopIteration", "NameError", "Abort", "Exception")


class Writer:
    """In the templates, `$i` is an integer, `$b` a condition, `$s` an iterable, `$l` a list, `$v` a variable, `$t` a
    new tag, `$k` a small constant and `$e` a class of exceptions."""

    def __init__(self, seed, symbolic):
        self.random, self.symbolic = random.Random(seed), symbolic
        self.tags, self.functions, self.generators = 20, [], []
        # Python allows no `:=` in the iterable of a comprehension, nor to its variable.
        self.no_walrus = 0

    def fill(self, template, depth):
        first, *parts = template.split("$")
        is_scope = " for " in template
        out = first
        for part in parts:
            closed = is_scope and (part[0] in "sl" or "lambda" in template)
            self.no_walrus += closed
            out += self.part(part[0], depth - 1) + part[1:]
            self.no_walrus -= closed
        return out

    def part(self, kind, depth):
        if kind == "t":
            self.tags += 3
            return str(self.tags)
        if kind in "vke":
            return self.random.choice({"v": NAMES, "k": "0123", "e": ERRORS}[kind])
        choices = {"i": self.integers, "b": self.conditions, "s": self.iterables, "l": self.lists}[kind](depth)
        return self.fill(self.random.choice(choices), depth)

    def integers(self, depth):
        leaves = ["$v", "$v", "$k", "w.note($t, $v)", "shadowed", "box.value"]
        leaves += ["x.size(0)", "int(x[0])", "int(x[-1])"] * self.symbolic
        if depth <= 0:
            return leaves
        found = [
            *("($i + $i)", "($i - $i)", "($i * $i % 7)", "($i // $i)", "($i % $i)", "(-$i)", "w.note($t, $i)"),
            *("($i if $b else $i)", "($i and $i)", "($i or $i)", "int($b)", "len($l)", "$l[$k]", "max($i, $i)"),
            *("sum($s)", "sum($s, $i)", "next(iter($s), $i)", "next(it)", "next(it, $i)", "min($s, default=$i)"),
            *("(lambda: $i)()", "(lambda a, b=$i: $i)($i)", "[f() for f in [lambda: $i for a in $s]][0]"),
            *("box.double", "box[$i]", "(box + $i)", "($i + box)", "(box + Crate(w, $i))", "Crate.of(w, $i)[$i]"),
            *("box($i, c=$i)", "box(*$s, c=$i)", "box($i, *$s, **{'c': $i}, z=$i)", "box(*$s, $i)"),
            *("{$k: $i, **{$k: $i}}[$k]", "len({$i for a in $s})", "sum({a: $i for a in $s}.values())"),
            *("len(f'{$k:>{$k}}{w.note($t, $k)!r}')", "functools.reduce(lambda a, b: $i, $s, $i)", "items.pop()"),
            *("(math.prod($s) % 5)", "divmod($i, $i)[1]", "abs($i)"),
            *(f"{name}($i)" for name in self.functions * 3),
        ]
        return leaves + found + ["(d := $i)", "(c := $i)"] * (not self.no_walrus)

    def conditions(self, depth):
        if depth <= 0:
            return ["$v > $k", "$v % 2 == 0", "w.note($t, $v) < 2"] + ["x[0] > 1", "x.size(0) > 2"] * self.symbolic
        return [
            *("($i < $i)", "($i == $i)", "($i <= $i < $i)", "($i != $i > $i >= $i)", "(not $b)", "($b and $b)"),
            *("($b or $b)", "($i in $s)", "($i not in ($i, $i))", "($i in box)", "(box < $i)", "(box < Crate(w, $i))"),
            *("any($b for a in $s)", "all($b for b in $s)", "any($s)", "all(map(lambda a: $b, $s))", "bool($l)"),
        ]

    def lists(self, depth):
        if depth <= 0:
            return ["[$v, $k, $v]", "items", "[1, 2, 3, 4]"]
        return [
            *("[$i, $i]", "[*$s, $i]", "list($s)", "sorted($s)", "[$i for a in $s]", "[$i for b in $s if $b]"),
            *("[$i for a in $s for b in $s]", "[shadowed for shadowed in $s]", "$l[$k:]", "list(tuple($s))"),
        ]

    def iterables(self, depth):
        if depth <= 0:
            return ["range($k)", "($v, $v)", "items[:3]", "it"] + ["range(x.size(0))"] * 2 * self.symbolic
        return [
            *(
                "$l[:4]",
                "range($i % 4)",
                "($i for a in $s)",
                "($i for b in $s if $b)",
                "(a + b for a in $s for b in $s)",
            ),
            *("map(lambda a: $i, $s)", "filter(lambda b: $b, $s)", "(a - b for a, b in zip($s, $s))", "iter($s)"),
            *("(a * b for a, b in enumerate($s))", "reversed($l[:4])", "itertools.chain($s, $s)", "evens(w, $s)"),
            *("itertools.islice(counting(w, $i, 1), $k)", "itertools.islice(($i for a in itertools.count()), $k)"),
            *("itertools.takewhile(lambda a: $b, $s)", "delegating(w, $s)", "it", "itertools.accumulate($s)"),
            *(f"{name}($i)" for name in self.generators * 3),
            *["(int(r) for r in (r * $i for r in x))", "(int(r + a) for a, r in enumerate(x))"] * self.symbolic,
        ]

    def block(self, depth, *, in_loop=False, yields=False):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            lines += self.statement(depth, in_loop, yields)
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop, yields):
        simple = [
            *("$v = $i", "$v = $i", "$v = $v = $i", "$v += $i", "$v, $v = $i, $i", "$v, *items = $s", "$v, $v = $s"),
            *("$v, ($v, box[$i]) = $i, ($i, $i)", "box.double = $i", "box.double += $i", "box[$i] -= $i", "$i"),
            *("items[$k] += $i", "items.append($i)", "items += list($s)[:2]", "it = iter($s)", "it = ($i for a in $s)"),
            *("w.note($t)", "other = box; other += $i; $v = other", "assert $b, w.note($t)", "del items[$k]"),
        ]
        simple += ["break", "continue", "if $b: break", "if $b: continue"] * 2 * in_loop + ["yield $i"] * 12 * yields
        if self.symbolic:
            simple += ["y = y + $i", "y = y * 2 - x.sum()", "y += $i", "y = y + sum(r * $i for r in x)"] * 2
            simple += ["y = y + sum(r + y for r in x if r > $k)", "if y > $i: y = y - $i"]
        if self.random.random() < 0.12:
            simple = [
                "raise $e",
                "if $b: raise $e($i)",
                "raise $e from Oops()",
                "del $v",
                "if $b: return $i",
                "return $i",
            ]
        if depth <= 0 or self.random.random() < 0.5:
            return [self.fill(self.random.choice(simple), self.random.randint(1, 3))]
        return self.compound(depth, in_loop, yields)

    def compound(self, depth, in_loop, yields):
        def clause(header, chance=1.0, loops=in_loop):
            if self.random.random() > chance:
                return []
            return [self.fill(header, 2), *self.block(depth - 1, in_loop=loops, yields=yields)]

        kind = self.random.choice(["if", "if", "for", "for", "while", "try", "try", "with", "def", "class"])
        if kind == "if":
            return clause("if $b:") + clause("elif $b:", 0.3) + clause("else:", 0.5)
        if kind == "for":
            headers = ["for $v in $s:", "for $v, $v in enumerate($s):", "for $v, box.value in zip($s, $s):"]
            headers += [
                "for row in x:",
                "for row in (r + $i for r in x):",
                "for $v, row in enumerate(x):",
            ] * self.symbolic
            header = self.random.choice(headers)
            first, *body = clause(header, loops=True)
            return [first, *["    y = y + row"] * ("row" in header), *body, *clause("else:", 0.3)]
        if kind == "while":
            name = self.fill("n$t", 0)
            return [
                f"{name} = 0",
                *clause(f"while ({name} := {name} + 1) < 4 and $b:", loops=True),
                *clause("else:", 0.3),
            ]
        if kind == "try":
            handlers = clause("except $e:", 0.6) + clause("except ($e, $e) as error:", 0.5)
            handlers += ["    raise"] if handlers and self.random.random() < 0.2 else []
            handlers += clause("except Exception:", 0.5)
            otherwise = clause("else:", 0.3) if handlers else []
            return clause("try:") + handlers + otherwise + clause("finally:", 0.4 if handlers else 1.0)
        if kind == "with":
            managers = ["Manager(w, $t, $k > 1)", "Manager(w, $t, True) as $v", "managed(w, $t) as box[$i]"]
            managers += ["contextlib.suppress($e, $e)", "Manager(w, $t, False) as ($v, $v)"]
            return clause(f"with {', '.join(self.random.sample(managers, self.random.randint(1, 2)))}:")
        return self.definition(depth) if kind == "def" or self.random.random() < 0.9 else self.local_class()

    def definition(self, depth):
        name, yields = self.fill("f$t", 0), self.random.random() < 0.5
        generic = "[T]" if sys.version_info >= (3, 12) and self.random.random() < 0.3 else ""
        lines = [self.fill(f"def {name}{generic}(a, b=$i):", 1), "    nonlocal c, d, it, items, y"]
        lines += ["    w.note(len(T.__name__))"] if generic and self.random.random() < 0.3 else []
        if yields:
            lines += [self.fill("    for b in $s:", 1), "        yield a + b"]
        lines += self.block(depth - 1, yields=yields) + [self.fill("    return $i", 2)]
        (self.generators if yields else self.functions).append(name)
        return lines

    def local_class(self):
        return [self.fill(line, 1) for line in ("class Local(Box):", "    size = w.note($t, $k)", "box = Local(w, $i)")]

    def program(self):
        lines = ["def main(w, x):", "    a, b, c, d = 1, 2, 3, 4", "    items, box = [3, 1, 2], Box(w, 2)"]
        lines += ["    it, y = iter((5, 6, 7, 8)), x.sum()"]
        for _ in range(self.random.randint(1, 2 if self.symbolic else 4)):
            lines += ["    try:", *(f"    {line}" for line in self.block(2 if self.symbolic else 3))]
            if self.symbolic:
                lines += [self.random.choice(["    except Oops:", "    except Exception:"]), "        w.note(18)"]
            else:
                lines += ["    except (Exception, Abort) as error:", "        w.note(type(error).__name__)"]
        lines += ["    return y + a + 3 * b + 5 * c + 7 * d + 11 * sum(items) + 13 * box.value + next(it, 0)"]
        return "\n".join(lines) + "\n"


def program(seed, *, symbolic=False):
    """The source of `main`, which needs the names in PRELUDE."""
    return Writer(seed, symbolic).program()
