"""Write LLVM IR from expressions. All generated source comes from this file; `str(code)` shows it.

A value is either one float for the whole block or a vector with a lane per particle. Vectors are
explicit, so SIMD does not depend on an optimiser's mood. No fast-math flag is set and fused
multiply-adds are spelled out, so every lane does the same arithmetic.
"""

import platform
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from pymc_falsify.simulators.ode.elementary import EXPANSIONS
from pymc_falsify.simulators.ode.expression import Expr, Value, as_expr, leaf, walk

_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_COMPARISONS = {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "rint": "rint", "fma": "fmuladd"}
_ONE_BITS = 1023 << 52
_NAME = re.compile(r"%\w+")


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


class Register(NamedTuple):
    name: str
    wide: bool
    element: str = "double"


class _Loop(NamedTuple):
    """The lines before a loop that is being written, and the instructions moved there from it."""

    before: list[str]
    hoisted: dict[str, Register]


class Code:
    """One function, `kernel(*arrays, *numbers)`, which returns a float."""

    def __init__(self, lanes: int, arrays: Sequence[str], numbers: Sequence[str]) -> None:
        self.lanes = lanes
        self._arguments = [f"ptr noalias %{name}" for name in arrays]
        self._arguments += [f"double %{name}" for name in numbers]
        self.numbers = {name: leaf(Register(f"%{name}", False), fixed=True) for name in numbers}
        self._declarations: dict[str, None] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._loops: list[_Loop] = []
        #: How many loops lie around the instruction that gives each name its value.
        self._depths: dict[str, int] = {}
        self._ids = count()
        # Expressions and instructions that are computed on every path to the current line.
        self._known: dict[Expr | str, Register] = {}

    def __str__(self) -> str:
        probes = '"probe-stack"="inline-asm"' if _is_x86() else ""
        head = f"define double @kernel({', '.join(self._arguments)}) nounwind {probes} {{"
        return "\n".join([*self._declarations, head, *self._entry, *self._lines, "}"])

    def variable(self, initial: Value, wide: bool = True) -> "Variable":
        return Variable(self, initial, wide)

    def read(self, array: str, index: Value, fixed: bool = False) -> Expr:
        """`array[index]`, lane by lane if the index has lanes."""
        where = self._emit(index)
        loaded = [self._new(f"load double, ptr {at}") for at in self._addresses(array, where)]
        return leaf(self._pack(loaded, where.wide), fixed)

    def write(self, array: str, index: Value, value: Value, element: str = "double") -> None:
        """`array[index] = value`, for an index without lanes."""
        name = self._operand(self._emit(value), False)
        if element != "double":
            name = self._new(f"fptosi double {name} to {element}")
        (address,) = self._addresses(array, self._emit(index), element)
        self._lines.append(f"store {element} {name}, ptr {address}")

    def scatter(self, array: str, starts: Expr, offset: Value, value: Expr) -> None:
        """`array[starts + offset] = value`, with a start per lane."""
        shift = self._integer(self._operand(self._emit(offset), False))
        rows = self._addresses(array, self._emit(starts))
        for row, name in zip(rows, self._unpack(self._emit(value), True), strict=True):
            address = self._pure(f"getelementptr double, ptr {row}, i64 {shift}", False).name
            self._lines.append(f"store double {name}, ptr {address}")

    def compute(self, values: Sequence[Expr]) -> None:
        """Work these out here, and not within a loop that follows."""
        for value in values:
            self._emit(value)

    def lane_numbers(self) -> Expr:
        return leaf(self._pack([f"{lane}.0" for lane in range(self.lanes)], True))

    def lane(self, value: Expr, number: Expr) -> Expr:
        vector, index = self._operand(self._emit(value), True), self._emit(number).name
        text = f"extractelement {self._type(True)} {vector}, i64 {self._integer(index)}"
        return leaf(self._pure(text, False))

    def any(self, condition: Expr) -> Expr:
        mask = f"{self._type(True, 'i1')} {self._operand(self._emit(condition), True, 'i1')}"
        bits = self._new(f"bitcast {mask} to i{self.lanes}")
        return leaf(self._pure(f"icmp ne i{self.lanes} {bits}, 0", False, "i1"))

    @contextmanager
    def when(self, condition: Expr, then_go_to: str | None = None) -> Iterator[None]:
        body, after = f"b{next(self._ids)}", f"b{next(self._ids)}"
        test = self._operand(self._emit(condition), False, "i1")
        self._lines += [f"br i1 {test}, label %{body}, label %{after}", f"{body}:"]
        known_outside = len(self._known)
        yield
        while len(self._known) > known_outside:
            self._known.popitem()
        self._lines += [f"br label %{then_go_to or after}", f"{after}:"]

    @contextmanager
    def loop(self, condition: Callable[[], Expr]) -> Iterator[None]:
        head = f"b{next(self._ids)}"
        self._loops.append(_Loop(self._lines, {}))
        self._lines = [f"br label %{head}", f"{head}:"]
        with self.when(condition(), then_go_to=head):
            yield
        self._lines = self._loops.pop().before + self._lines

    @contextmanager
    def each(self, stop: Value, stride: int = 1) -> Iterator[Expr]:
        """`for index in range(0, stop, stride)`."""
        counter = self.variable(0, wide=False)
        with self.loop(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + stride)

    @contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """Treat numbers below 1e-308 as zero. On x86 each of them costs a hundred cycles."""
        if not _is_x86():
            yield
            return
        self._entry += ["%saved = alloca i32", "%flushing = alloca i32"]
        self._lines.append("call void @llvm.x86.sse.stmxcsr(ptr %saved)")
        flags = self._new(f"or i32 {self._new('load i32, ptr %saved')}, {0x8040}")
        self._lines.append(f"store i32 {flags}, ptr %flushing")
        self._lines.append("call void @llvm.x86.sse.ldmxcsr(ptr %flushing)")
        yield
        self._lines.append("call void @llvm.x86.sse.ldmxcsr(ptr %saved)")
        for name in ("stmxcsr", "ldmxcsr"):
            self._declarations[f"declare void @llvm.x86.sse.{name}(ptr)"] = None

    def finish(self, result: Expr) -> None:
        self._lines.append(f"ret double {self._emit(result).name}")

    def _type(self, wide: bool, element: str = "double") -> str:
        return f"<{self.lanes} x {element}>" if wide else element

    def _new(self, instruction: str, depth: int | None = None) -> str:
        name = f"%v{next(self._ids)}"
        lines = self._lines if depth is None else self._loops[depth].before
        lines.append(f"{name} = {instruction}")
        self._depths[name] = len(self._loops) if depth is None else depth
        return name

    def _pure(self, instruction: str, wide: bool, element: str = "double") -> Register:
        """An instruction without effects, which is done once and outside all the loops it can."""
        if instruction not in self._known:
            depth = max([0, *[self._depths.get(name, 0) for name in _NAME.findall(instruction)]])
            if depth >= len(self._loops):
                self._known[instruction] = Register(self._new(instruction), wide, element)
            else:
                hoisted = self._loops[depth].hoisted
                if instruction not in hoisted:
                    hoisted[instruction] = Register(self._new(instruction, depth), wide, element)
                self._known[instruction] = hoisted[instruction]
        return self._known[instruction]

    def _operand(self, register: Register, wide: bool, element: str = "double") -> str:
        """The name of `register`, converted to that width and element type."""
        name = register.name
        if register.element != element:
            source = self._type(register.wide, register.element)
            to_truth = f"fcmp une {source} {name}, zeroinitializer"
            to_number = f"uitofp {source} {name} to {self._type(register.wide)}"
            name = self._pure(to_truth if element == "i1" else to_number, wide, element).name
        if register.wide or not wide:
            return name
        if not name.startswith("%"):
            return f"splat ({element} {name})"
        kind = self._type(True, element)
        first = self._pure(f"insertelement {kind} poison, {element} {name}, i64 0", True).name
        zeros = f"{self._type(True, 'i32')} zeroinitializer"
        return self._pure(f"shufflevector {kind} {first}, {kind} poison, {zeros}", True).name

    def _unpack(self, register: Register, wide: bool) -> list[str]:
        name = self._operand(register, wide)
        if not wide:
            return [name]
        text = f"extractelement {self._type(True)} {name}, i64"
        return [self._pure(f"{text} {lane}", False).name for lane in range(self.lanes)]

    def _pack(self, names: Sequence[str], wide: bool) -> Register:
        if not wide:
            return Register(names[0], False)
        vector = "poison"
        for lane, name in enumerate(names):
            text = f"insertelement {self._type(True)} {vector}, double {name}, i64 {lane}"
            vector = self._pure(text, True).name
        return Register(vector, True)

    def _integer(self, name: str) -> str:
        return self._pure(f"fptosi double {name} to i64", False).name

    def _addresses(self, array: str, index: Register, element: str = "double") -> list[str]:
        text = f"getelementptr {element}, ptr %{array}, i64"
        offsets = map(self._integer, self._unpack(index, index.wide))
        return [self._pure(f"{text} {offset}", False).name for offset in offsets]

    def _emit(self, value: Value) -> Register:
        value = as_expr(value)
        if value not in self._known:
            for node in walk([value], self._known):
                self._known[node] = self._translate(node)
        return self._known[value]

    def _translate(self, node: Expr) -> Register:
        op, args = node.op, node.args
        if op == "leaf":
            return node.payload
        if op == "constant":
            return Register("0x" + struct.pack(">d", node.payload).hex().upper(), False)
        if op in EXPANSIONS:
            return self._emit(EXPANSIONS[op](*args))
        # Two products stay unfused, so that equal ones cancel exactly.
        if op in ("add", "sub") and (args[0].op == "mul") != (args[1].op == "mul"):
            a, b = args
            if a.op == "mul":
                op, args = "fma", (*a.args, b if op == "add" else -b)
            else:
                op, args = "fma", (b.args[0] if op == "add" else -b.args[0], b.args[1], a)
        registers = [self._emit(arg) for arg in args]
        wide = any(register.wide for register in registers)
        kind, mask = self._type(wide), self._type(wide, "i1")
        if op in ("and", "or", "not"):
            truths = [self._operand(register, wide, "i1") for register in registers]
            if op == "not":
                op, truths = "xor", [*truths, "splat (i1 true)" if wide else "true"]
            return self._pure(f"{op} {mask} {', '.join(truths)}", wide, "i1")
        if op == "select":
            test = self._operand(registers[0], wide, "i1")
            yes, no = (self._operand(register, wide) for register in registers[1:])
            return self._pure(f"select {mask} {test}, {kind} {yes}, {kind} {no}", wide)
        names = [self._operand(register, wide) for register in registers]
        if op in _INSTRUCTIONS:
            return self._pure(f"{_INSTRUCTIONS[op]} {kind} {', '.join(names)}", wide)
        if op in _COMPARISONS:
            return self._pure(f"{_COMPARISONS[op]} {kind} {', '.join(names)}", wide, "i1")
        if op in _INTRINSICS:
            suffix = f"v{self.lanes}f64" if wide else "f64"
            return self._call(f"llvm.{_INTRINSICS[op]}.{suffix}", names, wide)
        if op in ("two_to", "mantissa", "exponent"):
            return self._float_bits(op, args[0], wide)
        lanes = zip(*(self._unpack(register, wide) for register in registers), strict=True)
        return self._pack([self._call(op, lane, False).name for lane in lanes], wide)

    def _call(self, function: str, names: Sequence[str], wide: bool) -> Register:
        kind = self._type(wide)
        signature = f"{kind} @{function}({', '.join([kind] * len(names))})"
        self._declarations[f"declare {signature} memory(none) speculatable nounwind willreturn"] = (
            None
        )
        arguments = ", ".join(f"{kind} {name}" for name in names)
        return self._pure(f"call {kind} @{function}({arguments})", wide)

    def _float_bits(self, op: str, x: Expr, wide: bool) -> Register:
        """Adding 2⁵² moves a small integer between a float's value and its low bits."""
        offset = 2.0**52 + 1023
        steps = {
            "two_to": [("shl", 52)],
            "mantissa": [("and", 2**52 - 1), ("or", _ONE_BITS)],
            "exponent": [("lshr", 52), ("or", _ONE_BITS + (52 << 52))],
        }[op]
        kind, integer = self._type(wide), self._type(wide, "i64")
        name = self._operand(self._emit(x + offset if op == "two_to" else x), wide)
        name = self._pure(f"bitcast {kind} {name} to {integer}", wide).name
        for instruction, bits in steps:
            operand = self._operand(Register(str(bits), False, "i64"), wide, "i64")
            name = self._pure(f"{instruction} {integer} {name}, {operand}", wide).name
        result = self._pure(f"bitcast {integer} {name} to {kind}", wide)
        return self._emit(leaf(result) - offset) if op == "exponent" else result


class Variable:
    """A value that changes from one pass of a loop to the next."""

    def __init__(self, code: Code, initial: Value, wide: bool) -> None:
        self._code, self._wide, self._slot = code, wide, f"%s{next(code._ids)}"
        code._entry.append(f"{self._slot} = alloca {code._type(wide)}")
        self.set(initial)

    def get(self) -> Expr:
        """Its value now, which later assignments leave alone."""
        name = self._code._new(f"load {self._code._type(self._wide)}, ptr {self._slot}")
        return leaf(Register(name, self._wide))

    def set(self, value: Value) -> None:
        name = self._code._operand(self._code._emit(value), self._wide)
        self._code._lines.append(f"store {self._code._type(self._wide)} {name}, ptr {self._slot}")
