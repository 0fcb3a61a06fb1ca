"""Every kind of kernel, compiled for processors and systems other than this one."""

import platform
import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytensor.tensor as pt
import pytest

import pymc_falsify as pf
from pymc_falsify.simulators.ode import jit, solver
from pymc_falsify.simulators.ode.kernel import ARRAYS, write_kernel

TARGETS = {
    "arm64-apple-darwin": "arm64",
    "aarch64-unknown-linux-gnu": "aarch64",
    "x86_64-pc-windows-msvc": "AMD64",
}
FORCED = pf.ODE(lambda t, y, p, u: u - p.k * pt.exp(y) / (1 + y), ["k"], [1])
SWING = pf.ODE(lambda t, y, p, u: (y[1], -p.k * pt.sin(y[0])), ["k"], [1, 0])
STRUCK = pf.ODE(
    lambda t, y, p, u: (y[1], -p.k * (t > 0.1) * pt.sqrt(1 + y[0])),
    ["k"],
    [1, 0],
    events=[
        pf.Event(lambda t, y, p, u: (y[0], -y[1] / 2), when=lambda t, y, p, u: y[0]),
        pf.Event(lambda t, y, p, u: 2 * y, at=[0.5]),
    ],
)


def kernels():
    """Each method for values, and the cheapest with sensitivities and with events.

    They come with the shared inputs of a solve.
    """
    times = np.linspace(0, 2, 41)
    forced = FORCED(times, pf.Signal([0, 1], 2), k=1).owner
    swing, struck = SWING(times[-5:], k=1).owner, STRUCK(times, k=1).owner
    methods = dict.fromkeys(rung.method for rung in solver.POLYNOMIAL + solver.KINKED)
    cases = [(forced, forced.op, method) for method in methods]
    cases += [(swing, swing.op, rung.method) for rung in solver.DENSE]
    for node, op in (
        (forced, forced.op.with_derivatives()),
        (struck, struck.op),
        (struck, struck.op.with_derivatives()),
    ):
        cases.append((node, op, op.solver.ladder[0].method))
    return [(op.problem, method, [v.data for v in node.inputs[2:]]) for node, op, method in cases]


def compiled(source, triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = llvm.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"This build of llvmlite has no backend for {triple}.")
    return jit._compile(source, target.create_target_machine(opt=2))


@pytest.mark.parametrize("triple", TARGETS)
def test_every_kind_of_kernel_compiles(triple, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: TARGETS[triple])
    for problem, method, _ in kernels():
        source = str(write_kernel(problem, method, 4))
        assert ("llvm.x86" in source) == triple.startswith("x86")
        assert b"kernel" in compiled(source, triple)


WRITE_AND_EXIT = """
.global write_and_exit
write_and_exit: mov x8, 64; svc 0; mov x0, 0; mov x8, 93; svc 0
"""


def program(kernel, arrays, numbers, printed):
    """A Linux program without a C library, which runs the kernel and writes out one array."""
    lines = [kernel]
    for name, array in arrays.items():
        items = ", ".join(f"i64 {bits}" for bits in np.ravel(array).astype(float).view(np.int64))
        lines.append(f"@{name} = global [{np.size(array)} x i64] [{items}]")
    arguments = [*(f"ptr @{name}" for name in arrays), *(f"double {x:.1f}" for x in numbers)]
    lines += [
        "declare void @write_and_exit(i64, ptr, i64)",
        "define void @_start() {",
        f"call double @kernel({', '.join(arguments)})",
        f"call void @write_and_exit(i64 1, ptr @{printed}, i64 {arrays[printed].nbytes})",
        "unreachable }",
    ]
    return "\n".join(lines)


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-ld"])),
    reason="It needs Debian's qemu-user and binutils-aarch64-linux-gnu.",
)
def test_arm64_kernels_give_the_same_solutions_under_qemu(tmp_path, monkeypatch):
    assemble = ["aarch64-linux-gnu-as", "-o", "system.o"]
    subprocess.run(assemble, input=WRITE_AND_EXIT, text=True, cwd=tmp_path, check=True)
    for problem, method, (times, pieces, settings) in kernels():
        here = solver.Solver(problem, (solver.Rung(method, 1),))
        size = len(times) * problem.system.n_outputs
        given = settings, [1], times, pieces, np.zeros(size), np.zeros(size), [0], [0], [0]
        arrays = {name: np.array(each, float) for name, each in zip(ARRAYS, given, strict=True)}
        numbers, printed = (1, 1, 1, len(times), 1), ARRAYS[4 + problem.sensitivities]
        with monkeypatch.context() as patch:
            patch.setattr(platform, "machine", lambda: "aarch64")
            source = program(here.source(0), arrays, numbers, printed)
        (tmp_path / "a.o").write_bytes(compiled(source, "aarch64-unknown-linux-gnu"))
        subprocess.run(["aarch64-linux-gnu-ld", "a.o", "system.o"], cwd=tmp_path, check=True)
        output = subprocess.check_output(["qemu-aarch64", tmp_path / "a.out"], timeout=60)
        addresses = [each.ctypes.data for each in arrays.values()]
        assert here._call(0, addresses, numbers) == 0 and arrays[printed].any()
        np.testing.assert_allclose(np.frombuffer(output), arrays[printed], 1e-9, 1e-12)
