"""Statements on scalars, for one thread or one iteration of a `T.Parallel`: order, capture and control flow."""

from reference.dtypes import BOOL, INT32, common_type

from random_programs.expressions import Expressions, Term


class ScalarCode:
    """`places` are the variables and elements that this thread or iteration alone writes, and `counters` those of
    them that take atomics. It reads whatever else `writer.leaf` offers under `loops`."""

    def __init__(self, writer, loops, places, counters=(), written=()):
        self.writer, self.choices = writer, writer.choices
        self.loops, self.places, self.counters, self.written = loops, places, counters, written
        self.named, self.nesting, self.is_in_loop = [], 0, False
        self.expressions = Expressions(self.choices, self.leaf, writer.is_wild)

    def leaf(self):
        has_effects = not self.writer.is_wild
        weights = {"place": 6, "other": 5, "named": 5 * bool(self.named), "macro": 2 * has_effects}
        kind = self.choices.weighted(weights | {"atomic": 3 * (has_effects and bool(self.counters))})
        if kind == "other":
            return self.writer.leaf(self.loops, self.written)
        if kind == "named":
            return self.choices.pick(self.named)
        if kind == "atomic":
            counter, name = self.choices.pick(self.counters), self.choices.pick(("add", "add", "max", "min"))
            return Term(f"T.atomic_{name}({counter}, {self.choices.between(1, 3)}, return_prev=True)", counter.dtype)
        place = self.choices.pick(self.places)
        if kind == "place" or place.dtype.bits <= 8:
            return place
        return self.call_macro(place)

    def call_macro(self, place):
        name = self.writer.macro(self.choices.pick(("bump", "exchange", "overwrite")))
        if name == "bump":
            return Term(f"bump({place})", place.dtype)
        if name == "exchange":
            return Term(f"exchange({place}, {self.choices.between(0, 5)})", place.dtype)
        return Term(f"overwrite({place}, {place})", place.dtype)

    def value(self, place=None):
        term = self.expressions.value(self.choices.pick((1, 0, 1, 2)))
        return self.writer.storable(term, place.dtype) if place else term

    def test(self):
        if not self.writer.is_wild:
            return self.expressions.condition(self.choices.between(0, 1))
        index = self.choices.pick(list(self.loops))  # a wild value may be undefined
        return f"({index} + {self.writer.uniform()}) % {self.choices.between(2, 4)} {self.choices.pick(('==', '>'))} 0"

    def statements(self, count):
        may_nest = self.nesting < 2
        forms = {self.assign: 4, self.update: 4, self.bind: 3, self.swap: 1, self.container: 2, self.macro_statement: 1}
        forms |= {self.branch: 3 * may_nest, self.loop: 2 * may_nest, self.leave: 3 * self.is_in_loop}
        for _ in range(count):
            self.choices.weighted(forms)()

    def nested(self, heading, *, index=None, is_loop=False, first_line=None):
        before = list(self.named), self.is_in_loop
        self.nesting += 1
        self.is_in_loop |= is_loop
        self.named += [Term(index, INT32)] if index else []
        with self.writer.under(heading):
            if first_line:
                self.writer.line(first_line)
            self.statements(self.choices.between(0, 2 - self.nesting))
            self.update()
        self.nesting -= 1
        self.named, self.is_in_loop = before

    def assign(self):
        place = self.choices.pick(self.places)
        other = self.choices.pick(self.places)
        chained = f"{other} = " if other != place and self.choices.chance(20) else ""
        self.writer.line(f"{chained}{place} = {self.value(place)}")

    def update(self):
        place = self.choices.pick(self.places)
        value = self.value(place)
        if place.dtype is BOOL or (place.dtype.is_float and place.dtype.bits == 8):
            self.writer.line(f"{place} = {value}")
            return
        operators = ["+=", "+=", "-="] + ([] if common_type(place.dtype, value.dtype).is_float else ["^=", "|="])
        self.writer.line(f"{place} {self.choices.pick(operators)} {value}")

    def bind(self):
        name, value = self.writer.name("t"), self.value()
        self.writer.line(f"{name} = {value}")
        self.named.append(Term(name, value.dtype))

    def swap(self):
        first, second = self.choices.pick(self.places), self.choices.pick(self.places)
        if first == second:
            self.assign()
            return
        value = self.value(second) if self.choices.chance(50) else self.writer.storable(first, second.dtype)
        self.writer.line(f"{first}, {second} = {self.writer.storable(second, first.dtype)}, {value}")

    def container(self):
        """Saves two values, changes what they came from, and uses them afterwards."""
        name, place = self.writer.name("saved"), self.choices.pick(self.places)
        first, second = place, self.value()
        lines, keys = self.choices.pick(
            (
                ([f"{name} = [{first}, {second}]"], ("[0]", "[1]")),
                ([f"{name} = []", f"{name}.append({first})", f"{name}.append({second})"], ("[0]", "[1]")),
                ([f'{name} = {{"a": {first}, "b": {second}}}'], ('["a"]', '["b"]')),
                ([f"{name} = {{}}", f"{name}[0] = {first}", f"{name}.update(b={second})"], ("[0]", '["b"]')),
                ([f"{name} = SimpleNamespace(a={first})", f"{name}.b = {second}"], (".a", ".b")),
                ([f"{name} = [({first}, [{second}]) for _k in (0, 1)]"], ("[0][0]", "[1][1][0]")),
                ([f"{name} = (lambda *given: list(given))({first}, {second})"], ("[0]", "[1]")),
            )
        )
        for line in lines:
            self.writer.line(line)
        self.writer.line(f"{place} = {self.value(place)}")
        saved = [Term(name + key, term.dtype) for key, term in zip(keys, (first, second), strict=True)]
        self.named += saved
        target = self.choices.pick(self.places)
        self.writer.line(f"{target} = {self.writer.storable(self.choices.pick(saved), target.dtype)}")

    def macro_statement(self):
        place = self.choices.pick(self.places)
        if self.writer.is_wild or place.dtype.bits <= 8:
            self.assign()
        else:
            self.writer.line(f"{self.writer.macro('raise_to')}({place}, {self.value(place)})")

    def branch(self):
        self.nested(f"if {self.test()}")
        if self.choices.chance(20):
            self.nested(f"elif {self.test()}")
        if self.choices.chance(40):
            self.nested("else")

    def loop(self):
        index = self.writer.name("k")
        own = self.choices.pick(list(self.loops))
        stop = self.choices.pick(("2", f"{own} % 3", self.writer.uniform(), f"2 - {own}"))
        kind = self.choices.pick(("range", "range", "T.serial", "T.unroll", "while", "T.static_range"))
        if kind == "while":
            self.writer.line(f'{index} = T.alloc_var("int32")')
            self.nested(f"while {index} < {stop}", index=index, is_loop=True, first_line=f"{index} += 1")
        elif kind == "T.static_range":
            was_in_loop, self.is_in_loop = self.is_in_loop, False
            self.nested(f"for {index} in T.static_range(2)")
            self.is_in_loop = was_in_loop
        else:
            bounds = self.choices.pick((stop, stop, f"-1, {stop}, 2", f"{stop}, 0, -1", f"{stop}, -2, -2"))
            self.nested(f"for {index} in {kind}({bounds})", index=index, is_loop=True)

    def leave(self):
        with self.writer.under(f"if {self.test()}"):
            self.writer.line(self.choices.pick(("break", "continue")))
